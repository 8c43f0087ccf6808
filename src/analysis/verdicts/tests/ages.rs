//! Test 6: when an object's minimum age starts, and what restarts it.

use super::*;
use crate::config::Config;

/// The next analysis runs as a command that has received the agent's history of the earlier analyses.
fn ask_the_agent(node: &mut SimulatedNode) {
    node.analyser.history = ObjectHistory::from_agent(node.analyser.history.records_of(|_| true)).into();
}

fn reload(node: &mut SimulatedNode, config: &str) {
    node.analyser.reconfigure(&Config::parse(config).unwrap(), node.time.uptime);
}

#[track_caller]
fn assert_waits_ten_minutes(node: &mut SimulatedNode) {
    for (seconds, verdict) in [(0, Waiting), (599, Waiting), (1, Orphan)] {
        node.advance(seconds);
        assert_eq!(node.verdicts(), [verdict]);
    }
}

#[test]
fn the_wait_starts_when_the_last_holder_creator_or_custodian_has_gone() {
    for (command, name, holds) in
        [("python", "torch_7_1", true), ("python", "torch_101_1", false), (MANAGER, "torch_7_1", false)]
    {
        for by_command in [false, true] {
            let mut node = SimulatedNode::with("", ObjectHistory::for_agent());
            let process = node.start(command);
            node.leave(name).holders.extend(holds.then_some(process));
            node.analyse();
            node.advance(86_400);
            node.analyse();
            node.exit(process);
            if by_command {
                ask_the_agent(&mut node);
            }
            assert_waits_ten_minutes(&mut node);
        }
    }
}

#[test]
fn the_wait_starts_again_when_a_holder_that_only_the_kernel_knows_of_has_gone() {
    let mut node = SimulatedNode::with("", ObjectHistory::for_agent());
    node.leave("torch_7_1").hidden_holder = true;
    node.analyse();
    for _ in 0..3 {
        node.advance(600);
        assert_eq!(node.verdicts(), [InUse]);
    }
    node.files[0].hidden_holder = false;
    assert_eq!(node.verdicts(), [Waiting]);
    assert_waits_ten_minutes(&mut node);
}

#[test]
fn the_wait_starts_again_when_a_reload_drops_what_kept_the_object() {
    for config in
        ["[[gc.rules]]\naction = 'protect'", "[[gc.rules]]\naction = 'collect'\nmin_age = '7d'", "[gc]\nmin_age = '7d'"]
    {
        let mut node = SimulatedNode::with(config, ObjectHistory::for_agent());
        node.leave("torch_7_1");
        node.analyse();
        node.advance(86_400);
        node.analyse();
        reload(&mut node, "");
        assert_waits_ten_minutes(&mut node);
    }
}

#[test]
fn the_wait_starts_again_when_a_reload_lowers_the_pressure_threshold() {
    let mut node = SimulatedNode::with("[gc]\npressure = 0.9", ObjectHistory::for_agent());
    node.mount.bytes = Some(crate::model::Usage { used: 6, limit: 10 });
    node.leave("torch_7_1");
    node.analyse();
    node.advance(300);
    reload(&mut node, "");
    for (seconds, verdict) in [(0, Waiting), (29, Waiting), (1, Orphan)] {
        node.advance(seconds);
        assert_eq!(node.verdicts(), [verdict]);
    }
    reload(&mut node, "[gc]\nmode = 'enforce'");
    assert_eq!(node.verdicts(), [Orphan], "the mode changes no verdict");
}

#[test]
fn age_counts_from_the_newest_timestamp() {
    let mut node = SimulatedNode::with("", ObjectHistory::default());
    node.leave("torch_7_1");
    node.advance(599);
    assert_eq!(node.verdicts(), [Waiting]);
    node.advance(1);
    assert_eq!(node.verdicts(), [Orphan]);
    node.files[0].facts.touched = node.time.wall;
    assert_eq!(node.reason(), "kept: it is too young; it must be unneeded and untouched for 10m");
}

#[test]
fn a_clock_step_ages_nothing_in_the_agent() {
    let mut node = SimulatedNode::with("", ObjectHistory::for_agent());
    node.leave("torch_7_1");
    node.analyse();
    node.step_clock(86_400);
    assert_eq!(node.verdicts(), [Waiting]);
    node.advance(600);
    assert_eq!(node.verdicts(), [Orphan]);
}

#[test]
fn a_clock_step_ages_nothing_for_a_command_that_asks_the_agent() {
    let mut node = SimulatedNode::with("", ObjectHistory::for_agent());
    node.leave("torch_7_1");
    node.advance(500);
    node.analyse();
    ask_the_agent(&mut node);
    node.step_clock(86_400);
    assert_eq!(node.verdicts(), [Waiting]);
    node.advance(100);
    assert_eq!(node.verdicts(), [Orphan]);
}

#[test]
fn a_clock_step_makes_no_custodian_seem_newer() {
    let mut node = agent();
    node.start(MANAGER);
    node.leave("torch_7_1");
    node.analyse();
    node.leave("torch_7_2");
    node.step_clock(3600);
    assert_eq!(node.verdicts(), [Waiting, Waiting]);
}
