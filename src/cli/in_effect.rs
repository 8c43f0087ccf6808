//! The config that a command uses: its own file, combined with a running agent's policy.

use super::config_flag::ConfigFlag;
use super::failure::Failure;
use crate::agent::client::{self, NoAnswer};
use crate::analysis::policy::Policy;
use crate::config::{Config, Gc};

pub struct InEffect {
    pub config: Config,
    /// The other policies, each with the name of its source. Only their protect rules apply.
    others: Vec<(String, Policy)>,
    /// Set if an agent is running but did not answer, so its protect rules are unknown.
    pub silent_agent: Option<NoAnswer>,
}

impl InEffect {
    /// Without `--config`, a running agent's policy, producers and caps on relief replace those of the file.
    pub fn load(flag: &ConfigFlag) -> Result<Self, Failure> {
        let mut config = flag.load()?;
        let (mut others, mut silent_agent, mut has_main_policy) = (Vec::new(), None, flag.config.is_some());
        for answer in client::policies() {
            match answer {
                Ok(agent) if !std::mem::replace(&mut has_main_policy, true) => {
                    others.push((flag.source().path.display().to_string(), Policy::new(&config.gc)));
                    // The agent's `assume_full_view` describes the agent's view, not this command's.
                    config.gc = Gc { assume_full_view: config.gc.assume_full_view, ..agent.gc };
                    (config.producers, config.relief) = (agent.producers, agent.relief);
                }
                Ok(agent) => others.push(("the running agent".into(), Policy::new(&agent.gc))),
                Err(no_answer) => silent_agent = Some(no_answer),
            }
        }
        Ok(Self { config, others, silent_agent })
    }

    pub fn policy(&self) -> Policy {
        Policy { others: self.others.clone(), ..Policy::new(&self.config.gc) }
    }
}
