//! The counters that say who leaked, and what a dry run would have done.

use std::fs;

use crate::support::product::shmwarden_as;
use crate::support::shm::PAGE;
use crate::support::{Agent, Job, eventually, json, json_of, sandbox, shm, shmwarden, stdout_of};
use crate::{ENFORCE, collect};

const LEAKED: &str = "shmwarden_leaked_bytes_total";
const WOULD_FREE: &str = "shmwarden_gc_would_free_bytes_total";
const USED_AGAIN: &str = "shmwarden_gc_used_again_total";

fn pages(count: u64) -> f64 {
    (count * PAGE) as f64
}

#[test]
fn each_orphan_counts_once_in_every_mode() {
    sandbox::run_as_root(|| {
        let agent = Agent::start(&ENFORCE.replace("enforce", "off"));
        agent.wait_for_inventory();
        for name in [LEAKED, WOULD_FREE, USED_AGAIN] {
            assert_eq!(agent.scrape().matching(name, &[]).first().map(|series| series.value), Some(0.0), "{name}");
        }
        for (mode, count) in [("off", 1), ("dry-run", 2), ("enforce", 3)] {
            fs::write(&agent.config, ENFORCE.replace("enforce", mode)).unwrap();
            agent.wait_for("shmwarden_gc_mode", &[("mode", mode)], 1.0);
            agent.wait_for_inventory();
            shm::leave_as(54321, &format!("torch_77777_1_{count}"));
            agent.wait_for(LEAKED, &[("user", "54321"), ("producer", "torch")], pages(count));
        }
        agent.wait_for("shmwarden_gc_freed_bytes_total", &[], pages(3));
        agent.wait_for_inventory();
        let scrape = agent.scrape();
        assert_eq!([LEAKED, WOULD_FREE, USED_AGAIN].map(|name| scrape.sum(name, &[])), [pages(3), pages(2), 0.0]);
    });
}

#[test]
fn an_orphan_counts_once_whether_the_collector_or_an_inventory_finds_it() {
    sandbox::run(|| {
        (0..100).for_each(|number| shm::leave(format!("torch_77777_1_{number}")));
        // A scan lists only a part of the files, so the collector finds and removes some between two inventories.
        let agent = Agent::start(&ENFORCE.replace("inventory_interval = '1s'", "max_files_per_user = 20"));
        agent.wait_for("shmwarden_gc_removed_total", &[], 100.0);
        assert_eq!(agent.scrape().sum(LEAKED, &[]), pages(100));
    });
}

#[test]
fn what_a_command_removes_counts_once_whether_or_not_the_agent_had_found_it() {
    sandbox::run_as_root(|| {
        shm::leave("torch_77777_1_0");
        collect();
        let found_at_once = "[[gc.rules]]\naction = 'collect'\nuser = 54321\nmin_age = 0";
        let agent = Agent::start(&format!("{}\n{found_at_once}", crate::support::agent::FAST_SCAN));
        shm::leave_as(54321, "torch_77777_1_1");
        shm::leave_as(54322, "torch_77777_1_2");
        agent.wait_for(LEAKED, &[], pages(1));
        eventually("the young file's counter starts at 0", || {
            agent.scrape().matching(LEAKED, &[("user", "54322")]).first().map(|series| assert_eq!(series.value, 0.0))
        });
        assert_eq!(collect()["freed_bytes"], 2 * PAGE);
        agent.wait_for("shmwarden_gc_freed_bytes_total", &[], pages(2));
        agent.wait_for_inventory();
        let scrape = agent.scrape();
        assert_eq!(
            ["54321", "54322", "root"].map(|user| scrape.sum(LEAKED, &[("user", user)])),
            [pages(1), pages(1), 0.0]
        );
    });
}

#[test]
fn a_dry_run_warns_once_of_each_object_that_is_used_again() {
    sandbox::run_as_root(|| {
        let names = ["read", "written", "held", "consumed", "idle"];
        (0..names.len()).for_each(|number| shm::leave_as(54321, &format!("torch_77777_1_{number}")));
        let agent = Agent::start(&ENFORCE.replace("enforce", "dry-run"));
        agent.wait_for(WOULD_FREE, &[("user", "54321"), ("producer", "torch")], pages(5));
        for command in ["ls", "gc", "doctor"] {
            json(&[command]);
        }
        agent.wait_for_inventory();
        assert_eq!(agent.scrape().matching(USED_AGAIN, &[("producer", "torch")])[0].value, 0.0);
        assert!(stdout_of(&mut shmwarden(&["status"])).contains("would have freed 20 KiB. None of that"));

        fs::read(shm::path("torch_77777_1_0")).unwrap();
        agent.wait_for(USED_AGAIN, &[], 1.0);
        let write = || fs::write(shm::path("torch_77777_1_1"), shm::leftover_content()).unwrap();
        write();
        let holder = Job::python(
            "fds = [os.open(f'/dev/shm/torch_77777_1_{n}', os.O_RDONLY) for n in (2, 3)]\n\
             os.unlink('/dev/shm/torch_77777_1_3'); pause()",
        );
        agent.wait_for(USED_AGAIN, &[("producer", "torch")], 4.0);
        holder.kill();
        write();
        agent.wait_for("shmwarden_orphans", &[], 4.0);
        agent.wait_for_inventory();
        let scrape = agent.scrape();
        assert_eq!([LEAKED, WOULD_FREE, USED_AGAIN].map(|name| scrape.sum(name, &[])), [pages(5), pages(5), 4.0]);
        for (number, name) in names.into_iter().enumerate() {
            let warning = format!("warning: torch_77777_1_{number} in /dev/shm (torch, user 54321) was used again");
            assert_eq!(agent.log().matches(&warning).count(), usize::from(name != "idle"), "{name}");
        }
        let screen = stdout_of(&mut shmwarden(&["status"]));
        assert!(screen.contains("4 objects that were used again") && screen.contains("torch_77777_1_1 in"), "{screen}");
        for (uid, listed) in [(54321, 4), (54322, 0)] {
            let dry_run = &json_of(&mut shmwarden_as(uid, &["status"]))["agent"]["dry_run"];
            assert_eq!(dry_run["used_again"], 4);
            assert_eq!(dry_run["latest_used_again"].as_array().unwrap().len(), listed);
        }
    });
}

#[test]
fn a_renamed_orphan_is_used_again_under_its_producer_and_status_stops_advising_removal() {
    sandbox::run_as_root(|| {
        ["torch_77777_1_0", "torch_77777_1_1"].into_iter().for_each(|name| shm::leave_as(54321, name));
        let agent = Agent::start(&ENFORCE.replace("enforce", "dry-run"));
        agent.wait_for(WOULD_FREE, &[], pages(2));
        let advises_removal = || stdout_of(&mut shmwarden(&["status"])).contains("gc --apply");
        assert!(advises_removal());

        fs::rename(shm::path("torch_77777_1_0"), shm::path("kept")).unwrap();
        agent.wait_for(USED_AGAIN, &[("producer", "torch")], 1.0);
        assert!(!advises_removal());
    });
}

#[test]
fn an_access_time_that_the_agent_moved_is_no_use() {
    sandbox::run_as_root(|| {
        shm::leave_as(54321, "torch_77777_1_1");
        let accessed = || shm::path("torch_77777_1_1").metadata().unwrap().accessed().unwrap();
        let before = accessed();
        fs::write(sandbox::scratch("config.toml"), ENFORCE.replace("enforce", "dry-run")).unwrap();
        // Without CAP_FOWNER, as under systemd, the agent cannot read with O_NOATIME.
        let mut serve = std::process::Command::new("setpriv");
        serve.args(["--bounding-set=-fowner", crate::support::product::BINARY, "serve", "--config", "config.toml"]);
        let agent = Agent::start_with(&mut serve);
        agent.wait_for(WOULD_FREE, &[], pages(1));
        agent.wait_for_inventory();
        assert_ne!(accessed(), before);
        assert_eq!(agent.scrape().sum(USED_AGAIN, &[]), 0.0);
    });
}
