//! A job that succeeds gets a warning if a longer run would fail, and none if it would not.

use super::code_fixes::{PythonJob, loader};
use crate::Run;
use crate::support::{sandbox, tools};

/// The id and the snippet of the first fix of the only warning.
#[track_caller]
fn first_fix(run: &Run) -> (&str, &str) {
    let [warning] = &run.report["warnings"].as_array().unwrap()[..] else { panic!("{:#}", run.report["warnings"]) };
    assert!(run.said.lines().count() <= 20, "{}", run.said);
    (warning["fixes"][0]["id"].as_str().unwrap(), warning["fixes"][0]["snippet"].as_str().unwrap())
}

#[test]
fn a_short_run_that_keeps_its_batches_is_told_when_it_would_fail() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        let job = PythonJob { python: &python, setup: "ulimit -Sn 1024" };
        let code = loader("[(torch.ones(9), 7)] * 500", "results.append(batch[1]); __import__('time').sleep(0.02)");
        let leaks = job.passes(&code);
        let (id, snippet) = first_fix(&leaks);
        assert_eq!(id, "copy_tensors");
        assert!(leaks.said.contains("reaches the limit of 1,024 open files after"), "{}", leaks.said);
        assert!(leaks.report["shm_size_needed_bytes"].is_null());

        let fixed = job.passes(&format!("{snippet}\n{}", code.replace("batch[1]", "private(batch[1])")));
        assert!(fixed.report["warnings"][0].is_null());
    });
}

#[test]
fn workers_that_copy_the_datasets_list_are_told_to_use_an_array() {
    const DATASET: &str = "
import numpy, time
class Rows:
    def __init__(self):
        self.rows = [f'{index:01000}'.encode() for index in range(400_000)]
        # FIX
    def __len__(self):
        return 200
    def __getitem__(self, index):
        time.sleep(0.05)
        return sum(len(row) for row in self.rows[2000 * index : 2000 * (index + 1)])
";
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        let job = PythonJob { python: &python, setup: "" };
        let code = [DATASET, &loader("Rows()", "pass").replace("'timeout': 5", "'timeout': 60")].concat();
        let copies = job.passes(&code);
        let (id, snippet) = first_fix(&copies);
        assert!(id == "numpy_index" && copies.said.contains("as it copied the main process's objects"));
        assert!(job.passes(&code.replace("# FIX", snippet)).report["warnings"][0].is_null());
    });
}

#[test]
fn a_job_that_keeps_a_bounded_number_of_batches_gets_no_warning() {
    let Some(python) = tools::torch_1_10() else { return };
    sandbox::run(|| {
        let job = PythonJob { python: &python, setup: "" };
        for release in ["del results[:-60]", "results = results * (len(results) < 60)"] {
            let step = format!("results.append(batch); {release}; __import__('time').sleep(0.02)");
            let run = job.passes(&loader("[torch.ones(9)] * 600", &step).replace("'timeout': 5", "'timeout': 60"));
            assert!(run.report["warnings"][0].is_null(), "{release}");
        }
    });
}
