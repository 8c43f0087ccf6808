//! What a pass did with one orphan.

use crate::analysis::verdicts::KernelAnswer;

#[derive(Clone, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    WouldRemove,
    Removed,
    /// Left for the next pass, because this pass reached a limit or ended with an error.
    Deferred,
    /// Test 7 failed when it was repeated just before the removal.
    Kept(KernelAnswer),
    Failed(String),
}

impl Outcome {
    pub fn as_str(&self) -> &'static str {
        self.into()
    }

    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Kept(answer) => Some(answer.describe()),
            Self::Failed(reason) => Some(reason),
            _ => None,
        }
    }
}
