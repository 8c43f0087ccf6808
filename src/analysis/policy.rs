//! Applies the operator's rules: whether an object may be collected, and at what age. A rule never skips a safety test.

use std::time::Duration;

use crate::config::{Action, Gc, Glob, Rule};
use crate::model::{Mount, Snapshot, Uid, Usage, WorkloadId, WorkloadKind};
use crate::producers::{Collected, Producer};

#[derive(Clone, Debug)]
pub struct Policy {
    pub settings: Gc,
    /// From `--min-age`. It replaces the built-in ages, and is a lower bound for the ages of rules.
    pub min_age: Option<Duration>,
    /// Other policies on the node, each with the name of its source. Their protect rules also apply.
    pub others: Vec<(String, Policy)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RuleId {
    /// A rule's index in the config.
    Configured(u16),
    /// An index into [`Policy::others`], and a rule's index in that policy.
    Other(u8, u16),
    /// The built-in rule for a mount that is at least `gc.pressure` full.
    UnderPressure,
    Default,
}

/// The facts about an object that rules can match.
#[derive(Clone, Copy)]
pub struct RuleInput<'a> {
    pub producer: &'a Producer,
    pub name: &'a str,
    pub uid: Uid,
    pub user: Option<&'a str>,
    pub mount: Option<&'a Mount>,
    pub workload: Option<&'a WorkloadId>,
    /// How full the object's mount is, from 0 to 1.
    pub pressure: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Collect {
        rule: RuleId,
        min_age: Duration,
    },
    Protect(RuleId),
    /// A protect rule names a workload, user or mount, and it is unknown whether the object matches.
    Undecided(RuleId),
    NotCovered,
}

impl Policy {
    pub fn new(settings: &Gc) -> Self {
        Self { settings: settings.clone(), min_age: None, others: Vec::new() }
    }

    pub fn decide(&self, input: &RuleInput) -> Decision {
        let protected_by_others =
            self.others.iter().zip(0..).find_map(|((_, other), index)| match other.decide(input) {
                Decision::Protect(RuleId::Configured(rule)) => Some(Decision::Protect(RuleId::Other(index, rule))),
                Decision::Undecided(RuleId::Configured(rule)) => Some(Decision::Undecided(RuleId::Other(index, rule))),
                _ => None,
            });
        match self.decide_by_own_rules(input) {
            own @ Decision::Collect { .. } => protected_by_others.unwrap_or(own),
            own => own,
        }
    }

    /// The first rule that matches decides, and the built-in rules come last.
    fn decide_by_own_rules(&self, input: &RuleInput) -> Decision {
        let collected = input.producer.collected;
        if collected == Collected::Never {
            return Decision::NotCovered;
        }
        let default_age = self.min_age.unwrap_or(self.settings.min_age.0);
        let mut lower_bound = self.min_age.unwrap_or_default();
        for (rule, id) in self.settings.rules.iter().zip((0..).map(RuleId::Configured)) {
            let min_age = rule.min_age.map_or(default_age, |age| age.0);
            let names_producer = !rule.producer.is_empty();
            match (rule.action, applies(rule, input)) {
                (_, Some(false)) => {}
                (Action::Protect, Some(true)) => return Decision::Protect(id),
                (Action::Protect, None) => return Decision::Undecided(id),
                (Action::Collect, _) if collected == Collected::OnRequest && !names_producer => {}
                (Action::Collect, Some(true)) => {
                    return Decision::Collect { rule: id, min_age: min_age.max(lower_bound) };
                }
                // The rule may apply to this object, so no later rule may collect it sooner.
                (Action::Collect, None) => lower_bound = lower_bound.max(min_age),
            }
        }
        let pressure_age = self.settings.pressure_min_age.0;
        match collected {
            Collected::ByDefault
                if self.min_age.is_none()
                    && input.pressure >= self.settings.pressure.0
                    && pressure_age < default_age =>
            {
                Decision::Collect { rule: RuleId::UnderPressure, min_age: pressure_age.max(lower_bound) }
            }
            Collected::ByDefault => Decision::Collect { rule: RuleId::Default, min_age: default_age.max(lower_bound) },
            _ => Decision::NotCovered,
        }
    }

    /// The rule's name, for use in a sentence.
    pub fn rule_name(&self, id: RuleId) -> String {
        match id {
            RuleId::Configured(index) => format!("rule {}", index + 1),
            RuleId::Other(policy, index) => format!("rule {} of {}", index + 1, self.others[usize::from(policy)].0),
            RuleId::UnderPressure => "the pressure rule".into(),
            RuleId::Default => "the default rule".into(),
        }
    }

    /// The lowest `pressure` threshold in the config, including `gc.pressure`.
    pub fn lowest_pressure(&self) -> f64 {
        let of_rules = self.settings.rules.iter().filter_map(|rule| rule.pressure);
        of_rules.map(|pressure| pressure.0).fold(self.settings.pressure.0, f64::min)
    }
}

/// How full a mount is: the highest ratio of its bytes, its inodes, and its bytes to its workload's memory limit.
pub fn pressure(mount: &Mount, snapshot: &Snapshot) -> f64 {
    let own = snapshot
        .workloads
        .iter()
        .filter(|workload| mount.workload.as_ref().is_some_and(|id| id.same_job(&workload.id)));
    let memory_limit = own.filter_map(|workload| workload.tightest.as_ref()?.limit_bytes).min();
    let of_memory = mount.bytes.zip(memory_limit).map(|(bytes, limit)| Usage { limit, ..bytes });
    [mount.bytes, mount.inodes, of_memory].into_iter().flatten().map(Usage::ratio).fold(0.0, f64::max)
}

/// Whether the rule matches. `None` if that depends on an unknown fact.
fn applies(rule: &Rule, input: &RuleInput) -> Option<bool> {
    let conditions = [
        Some(rule.producer.allows(|producer| producer.eq_ignore_ascii_case(&input.producer.name))),
        Some(rule.name.allows(|name| name.matches(input.name))),
        rule.mount.may_allow(|pattern| input.mount.map_or(Some(false), |mount| matches_mount(pattern, mount))),
        Some(rule.pressure.is_none_or(|pressure| input.pressure >= pressure.0)),
        rule.user.may_allow(|user| user.is(input.uid, input.user)),
        rule.workload.may_allow(|pattern| matches_workload(pattern, input.workload?)),
    ];
    if conditions.contains(&Some(false)) { Some(false) } else { conditions.iter().all(Option::is_some).then_some(true) }
}

/// A mount's id begins with its workload's name, so the result is unknown until that name has been found.
fn matches_mount(pattern: &Glob, mount: &Mount) -> Option<bool> {
    let may_be_renamed = !pattern.as_str().starts_with('/') && mount.workload.as_ref().is_some_and(|id| !id.is_named());
    // An id has the suffix `@DEVICE` only while another mount would have the same id.
    let id_without_device = mount.id.strip_suffix(&format!("@{}", mount.device)).unwrap_or(&mount.id);
    if pattern.matches(&mount.id) || pattern.matches(id_without_device) {
        Some(true)
    } else {
        (!may_be_renamed).then_some(false)
    }
}

fn matches_workload(pattern: &Glob, id: &WorkloadId) -> Option<bool> {
    // A pattern without a slash may name a container, whose name may not have been found yet.
    let may_be_container = id.kind == WorkloadKind::Pod && id.container.is_empty() && !pattern.as_str().contains('/');
    if pattern.matches_workload(id) { Some(true) } else { (id.is_named() && !may_be_container).then_some(false) }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::config::Config;
    use crate::model::{CgroupMemory, Workload};

    fn decide(config: &str, name: &str, change: impl FnOnce(&mut RuleInput, &mut Policy)) -> Decision {
        let config = Config::parse(config).unwrap();
        let (catalogue, mut policy) = (config.catalogue(), Policy::new(&config.gc));
        let workload = WorkloadId { pod: "train-7".into(), ..WorkloadId::new(WorkloadKind::Pod, "vision/train-7") };
        let mount = Mount { id: "/dev/shm".into(), ..Mount::default() };
        let producer = catalogue.get(catalogue.recognise(name.as_bytes()));
        let mut input = RuleInput {
            producer,
            name,
            uid: 1000,
            user: None,
            mount: Some(&mount),
            workload: Some(&workload),
            pressure: 0.0,
        };
        change(&mut input, &mut policy);
        policy.decide(&input)
    }

    fn collect(rule: RuleId, seconds: u64) -> Decision {
        Decision::Collect { rule, min_age: Duration::from_secs(seconds) }
    }

    #[test]
    fn pressure_shortens_the_default_age_but_adds_no_producer() {
        let full = |input: &mut RuleInput, _: &mut Policy| input.pressure = 1.0;
        assert_eq!(decide("", "torch_1_2", |_, _| {}), collect(RuleId::Default, 600));
        assert_eq!(decide("", "torch_1_2", full), collect(RuleId::UnderPressure, 30));
        assert_eq!(decide("", "psm_01234567", full), Decision::NotCovered);
    }

    #[test]
    fn each_condition_narrows_a_rule() {
        for (condition, applies) in [
            ("producer = 'torch'", true),
            ("producer = ['nccl', 'joblib']", false),
            ("name = 'torch_1_*'", true),
            ("name = 'torch_2_*'", false),
            ("user = 1000", true),
            ("user = 'root'", false),
            ("mount = '/dev/shm'", true),
            ("mount = 'web:*'", false),
            ("workload = 'vision/*'", true),
            ("workload = 'audio/*'", false),
            ("pressure = 0.9", false),
        ] {
            let decision = decide(&format!("[[gc.rules]]\naction = 'protect'\n{condition}"), "torch_1_2", |_, _| {});
            assert_eq!(decision == Decision::Protect(RuleId::Configured(0)), applies, "{condition}");
        }
    }

    #[test]
    fn only_a_rule_that_names_a_producer_opts_it_in() {
        let rules = "[[gc.rules]]\naction = 'collect'\nname = '*'\n[[gc.rules]]\naction = 'collect'\nproducer = 'python-shm'\nmin_age = '1h'";
        assert_eq!(decide(rules, "psm_01234567", |_, _| {}), collect(RuleId::Configured(1), 3600));
        assert_eq!(decide(rules, "torch_1_2", |_, _| {}), collect(RuleId::Configured(0), 600));
        for name in ["paddle_1_2_3", "PostgreSQL.1", "torch_model.pt"] {
            assert_eq!(decide(rules, name, |_, _| {}), Decision::NotCovered, "{name}");
        }
    }

    #[test]
    fn an_unknown_workload_keeps_the_object() {
        let unknown = |input: &mut RuleInput, _: &mut Policy| input.workload = None;
        let rule = |rest| format!("[[gc.rules]]\nworkload = 'audio/*'\n{rest}");
        assert_eq!(
            decide(&rule("action = 'protect'"), "torch_1_2", unknown),
            Decision::Undecided(RuleId::Configured(0))
        );
        assert_eq!(
            decide(&rule("action = 'collect'\nmin_age = '1h'"), "torch_1_2", unknown),
            collect(RuleId::Default, 3600)
        );
        assert_eq!(
            decide(&rule("action = 'collect'\nmin_age = 0"), "torch_1_2", unknown),
            collect(RuleId::Default, 600)
        );
    }

    #[test]
    fn a_workload_whose_name_was_not_found_may_be_the_protected_one() {
        let unnamed: &_ = Box::leak(Box::new(Arc::new(WorkloadId::new(WorkloadKind::Container, "0123456789ab"))));
        let mount: &_ = Box::leak(Box::new(Mount { workload: Some(Arc::clone(unnamed)), ..Mount::default() }));
        for (condition, expected) in [
            ("workload = 'web'", Decision::Undecided(RuleId::Configured(0))),
            ("mount = 'web:*'", Decision::Undecided(RuleId::Configured(0))),
            ("mount = '/dev/shm'", collect(RuleId::Default, 600)),
        ] {
            let rule = format!("[[gc.rules]]\naction = 'protect'\n{condition}");
            let decision =
                decide(&rule, "torch_1_2", |input, _| (input.workload, input.mount) = (Some(&**unnamed), Some(mount)));
            assert_eq!(decision, expected, "{condition}");
        }
    }

    #[test]
    fn a_rule_covers_every_mount_that_shares_the_id() {
        let twin: &_ = Box::leak(Box::new(Mount { id: "web:/dev/shm@0:0".into(), ..Mount::default() }));
        let rule = "[[gc.rules]]\naction = 'protect'\nmount = '*:/dev/shm'";
        assert_eq!(
            decide(rule, "torch_1_2", |input, _| input.mount = Some(twin)),
            Decision::Protect(RuleId::Configured(0))
        );
    }

    #[test]
    fn another_policy_can_protect_but_not_collect() {
        let with_other = |rule: &str| {
            let other = Policy::new(&Config::parse(&format!("[[gc.rules]]\n{rule}")).unwrap().gc);
            move |_: &mut RuleInput, policy: &mut Policy| policy.others.push(("the agent".into(), other))
        };
        assert_eq!(decide("", "torch_1_2", with_other("action = 'protect'")), Decision::Protect(RuleId::Other(0, 0)));
        assert_eq!(
            decide("", "psm_01234567", with_other("action = 'collect'\nproducer = 'python-shm'")),
            Decision::NotCovered
        );
    }

    #[test]
    fn pressure_counts_the_pods_memory_limit_if_it_is_below_the_mounts_size() {
        let id = Arc::new(WorkloadId::new(WorkloadKind::Pod, "a/b"));
        let mount =
            Mount { workload: Some(id.clone()), bytes: Some(Usage { used: 60, limit: 1000 }), ..Mount::default() };
        let tightest = Some(Arc::new(CgroupMemory { limit_bytes: Some(100), ..Default::default() }));
        let snapshot =
            Snapshot { workloads: vec![Workload { id, tightest, ..Default::default() }], ..Snapshot::default() };
        assert_eq!((pressure(&mount, &Snapshot::default()), pressure(&mount, &snapshot)), (0.06, 0.6));
    }

    #[test]
    fn no_rule_goes_below_the_age_on_the_command_line() {
        let an_hour = |input: &mut RuleInput, policy: &mut Policy| {
            (input.pressure, policy.min_age) = (1.0, Some(Duration::from_secs(3600)))
        };
        assert_eq!(decide("", "torch_1_2", an_hour), collect(RuleId::Default, 3600));
        assert_eq!(
            decide("[[gc.rules]]\naction = 'collect'\nmin_age = 0", "torch_1_2", an_hour),
            collect(RuleId::Configured(0), 3600)
        );
    }
}
