//! `--find-holders` names the variable and the line that keep the tensors of the jobs in `programs/holders.py`.

use std::path::Path;
use std::process::Command;

use crate::support::job::program_path;
use crate::support::{sandbox, scratch, sh, tools};
use crate::{BINARY, PYTHON, Run};

fn run(python: &Path, arguments: &str) -> Run {
    let run = format!("{BINARY} run --find-holders --report report.json -- {} {arguments}", python.display());
    let mut bash = Command::new("bash");
    bash.args(["-ec", &format!("mkdir -p tmp; ulimit -Sn 256; TMPDIR=$PWD/tmp exec {run}")]);
    let run = Run::of(bash.env("OMP_NUM_THREADS", "1"));
    assert_eq!(sh("find tmp -name 'shmwarden*'"), "");
    run
}

#[track_caller]
fn check(python: &Path, jobs: &[(&str, &str)]) {
    for (job, path) in jobs {
        let run = run(python, &format!("{} {job}", program_path("holders.py")));
        let holder = &run.report["holders"]["holders"][0];
        assert_eq!(holder["path"], *path, "{job}");
        let (name, line) = (job.split(' ').next().unwrap(), holder["lines"][0]["text"].as_str().unwrap());
        assert!(line.ends_with(&format!("# holder: {name}")), "{job}: {line}");
        assert!(run.said.contains(path) && run.said.contains(line), "{job}");
    }
}

#[test]
fn the_variable_and_its_line_are_named_in_current_pytorch() {
    let Some(python) = tools::torch() else { return };
    sandbox::run(|| {
        let attribute = "model.val_outputs[*]['y']";
        check(&python, &[("attribute", attribute), ("at_limit", "labels[*]"), ("arrays", "by_index[*]")]);
    });
}

#[test]
fn each_way_of_keeping_a_tensor_is_traced() {
    let Some(python) = tools::torch_1_10() else { return };
    sandbox::run(|| {
        check(
            &python,
            &[
                ("attribute file_system spawn", "model.val_outputs[*]['y']"),
                ("in_thread", "samples[*]"),
                ("in_child fork", "results[*]"),
                ("assigned", "targets[*]"),
                ("views", "columns[*]"),
                ("set_add", "seen[*]"),
                ("plus_equals", "history['labels'][*]"),
                ("cycle", "batches[*]"),
                ("million_rows", "outputs[*]['y'][*]"),
                ("traps", "kept[*][*][*][*]"),
                ("changing", "table[*]"),
                ("profiled", "items[*]"),
                ("fork", "kept[*]"),
            ],
        );
    });
}

#[test]
fn tensors_that_no_variable_holds_are_counted() {
    let Some(python) = tools::torch_1_10() else { return };
    sandbox::run(|| {
        let holders = program_path("holders.py");
        let autograd = run(&python, &format!("{holders} autograd"));
        assert!(autograd.report["holders"]["untraced"].as_u64() >= Some(97) && autograd.said.contains("not traced"));
        assert!(run(&python, &format!("{holders} few")).report["holders"].is_null());
    });
}

#[test]
fn the_users_own_sitecustomize_and_path_are_kept() {
    sandbox::run(|| {
        std::fs::create_dir(scratch("own")).unwrap();
        std::fs::write(scratch("own/sitecustomize.py"), "print('own')").unwrap();
        std::fs::write(scratch("job.py"), "import sys, sitecustomize\nprint(sitecustomize.__file__, sys.path)")
            .unwrap();
        let output = |run: &str| sh(&format!("PYTHONPATH=$PWD/own {run} {PYTHON} job.py"));
        assert_eq!(output(&format!("{BINARY} run --find-holders --")), output(""));
    });
}
