//! The policy that a command goes by, where a running agent has one of its own.

use super::failure::Failure;
use super::options::ConfigFlag;
use crate::agent::client::{self, NoAnswer};
use crate::analysis::policy::Policy;
use crate::config::{Config, Gc};

pub struct InEffect {
    pub config: Config,
    /// The policies that it does not go by, but whose protect rules hold too.
    others: Vec<(String, Policy)>,
    /// An agent runs, but did not say what it protects.
    pub silent_agent: Option<NoAnswer>,
}

impl InEffect {
    /// Without `--config`, an agent's policy and producers take the place of the file's.
    pub fn load(flag: &ConfigFlag) -> Result<Self, Failure> {
        let mut config = flag.load()?;
        let (mut others, mut silent_agent, mut is_chosen) = (Vec::new(), None, flag.config.is_some());
        for answer in client::policies() {
            match answer {
                Ok(agents) if !std::mem::replace(&mut is_chosen, true) => {
                    others.push((flag.source().path.display().to_string(), Policy::new(&config.gc)));
                    // That is about the agent's own view.
                    config.gc = Gc { assume_full_view: config.gc.assume_full_view, ..agents.gc };
                    config.producers = agents.producers;
                }
                Ok(agents) => others.push(("the running agent".into(), Policy::new(&agents.gc))),
                Err(no_answer) => silent_agent = Some(no_answer),
            }
        }
        Ok(Self { config, others, silent_agent })
    }

    pub fn policy(&self) -> Policy {
        Policy { others: self.others.clone(), ..Policy::new(&self.config.gc) }
    }
}
