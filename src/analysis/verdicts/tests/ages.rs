//! Test 6.

use super::*;
use crate::config::Config;

/// Makes the next analysis a command's, beside the agent that made the earlier ones.
fn ask_the_agent(scene: &mut Scene) {
    scene.analyst.history = History::from_agent(scene.analyst.history.records_of(|_| true)).into();
}

fn reload(scene: &mut Scene, config: &str) {
    scene.analyst.reconfigure(&Config::parse(config).unwrap(), scene.time.uptime);
}

#[track_caller]
fn assert_waits_ten_minutes(scene: &mut Scene) {
    for (seconds, verdict) in [(0, Waiting), (599, Waiting), (1, Orphan)] {
        scene.pass(seconds);
        assert_eq!(scene.verdicts(), [verdict]);
    }
}

#[test]
fn the_wait_starts_when_the_last_holder_creator_or_custodian_has_gone() {
    for (command, name, holds) in
        [("python", "torch_7_1", true), ("python", "torch_101_1", false), (MANAGER, "torch_7_1", false)]
    {
        for by_command in [false, true] {
            let mut scene = Scene::with("", History::for_agent());
            let process = scene.start(command);
            scene.leave(name).holders.extend(holds.then_some(process));
            scene.analyse();
            scene.pass(86_400);
            scene.analyse();
            scene.exit(process);
            if by_command {
                ask_the_agent(&mut scene);
            }
            assert_waits_ten_minutes(&mut scene);
        }
    }
}

#[test]
fn the_wait_starts_again_when_a_holder_that_only_the_kernel_knows_of_has_gone() {
    let mut scene = Scene::with("", History::for_agent());
    scene.leave("torch_7_1").hidden_holder = true;
    scene.analyse();
    for _ in 0..3 {
        scene.pass(600);
        assert_eq!(scene.verdicts(), [InUse]);
    }
    scene.files[0].hidden_holder = false;
    assert_eq!(scene.verdicts(), [Waiting]);
    assert_waits_ten_minutes(&mut scene);
}

#[test]
fn the_wait_starts_again_when_a_reload_drops_what_kept_the_object() {
    for config in
        ["[[gc.rules]]\naction = 'protect'", "[[gc.rules]]\naction = 'collect'\nmin_age = '7d'", "[gc]\nmin_age = '7d'"]
    {
        let mut scene = Scene::with(config, History::for_agent());
        scene.leave("torch_7_1");
        scene.analyse();
        scene.pass(86_400);
        scene.analyse();
        reload(&mut scene, "");
        assert_waits_ten_minutes(&mut scene);
    }
}

#[test]
fn the_wait_starts_again_when_a_reload_brings_the_pressure_rule_nearer() {
    let mut scene = Scene::with("[gc]\npressure = 0.9", History::for_agent());
    scene.mount.bytes = Some(crate::model::Usage { used: 6, limit: 10 });
    scene.leave("torch_7_1");
    scene.analyse();
    scene.pass(300);
    reload(&mut scene, "");
    for (seconds, verdict) in [(0, Waiting), (29, Waiting), (1, Orphan)] {
        scene.pass(seconds);
        assert_eq!(scene.verdicts(), [verdict]);
    }
    reload(&mut scene, "[gc]\nmode = 'enforce'");
    assert_eq!(scene.verdicts(), [Orphan], "the mode changes no verdict");
}

#[test]
fn age_counts_from_the_newest_timestamp() {
    let mut scene = Scene::with("", History::default());
    scene.leave("torch_7_1");
    scene.pass(599);
    assert_eq!(scene.verdicts(), [Waiting]);
    scene.pass(1);
    assert_eq!(scene.verdicts(), [Orphan]);
    scene.files[0].facts.touched = scene.time.wall;
    assert_eq!(scene.reason(), "kept: it has not yet been seen unneeded and untouched for 10m");
}

#[test]
fn a_clock_step_ages_nothing_in_the_agent() {
    let mut scene = Scene::with("", History::for_agent());
    scene.leave("torch_7_1");
    scene.analyse();
    scene.step_clock(86_400);
    assert_eq!(scene.verdicts(), [Waiting]);
    scene.pass(600);
    assert_eq!(scene.verdicts(), [Orphan]);
}

#[test]
fn a_clock_step_ages_nothing_for_a_command_that_asks_the_agent() {
    let mut scene = Scene::with("", History::for_agent());
    scene.leave("torch_7_1");
    scene.pass(500);
    scene.analyse();
    ask_the_agent(&mut scene);
    scene.step_clock(86_400);
    assert_eq!(scene.verdicts(), [Waiting]);
    scene.pass(100);
    assert_eq!(scene.verdicts(), [Orphan]);
}

#[test]
fn a_clock_step_makes_no_custodian_seem_newer() {
    let mut scene = agent();
    scene.start(MANAGER);
    scene.leave("torch_7_1");
    scene.analyse();
    scene.leave("torch_7_2");
    scene.step_clock(3600);
    assert_eq!(scene.verdicts(), [Waiting, Waiting]);
}
