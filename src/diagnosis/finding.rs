//! What `explain`, `doctor` and `run` report. These types are also their JSON.

use serde::Serialize;

use crate::model::Cause;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Diagnosis {
    /// Likeliest first. Empty when the cause is not known.
    pub findings: Vec<Finding>,
    /// Causes that fit the error text but not the evidence.
    pub ruled_out: Vec<RuledOut>,
    /// What else the reader should know, such as that an error is only a symptom.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub cause: Cause,
    pub certainty: Certainty,
    pub severity: Severity,
    /// One sentence.
    pub summary: String,
    pub evidence: Vec<String>,
    /// How the user can verify a finding that is not confirmed.
    pub check: Option<Check>,
    /// Best first: a change to the code comes before a limit that only postpones the failure.
    pub fixes: Vec<Fix>,
    /// Popular advice that does nothing for this cause.
    pub will_not_help: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Certainty {
    /// Evidence from this machine confirms the cause.
    Confirmed,
    Likely,
    Possible,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Severity {
    /// The cause has made a job fail, or is likely to make the next job fail.
    Critical,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Check {
    /// What to look for in the command's output.
    pub summary: String,
    pub command: String,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Fix {
    /// A fixed name for scripts, such as `ulimit` or `docker_shm_size`.
    pub id: &'static str,
    pub summary: String,
    /// A command, code or config to paste.
    pub snippet: Option<String>,
    pub language: Option<Language>,
    /// The fix needs root, or control over how the container or job is started.
    pub needs_admin: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Language {
    Shell,
    Python,
    Yaml,
    /// Options to add to a command that the user already has, such as `docker run`.
    Flags,
    /// Lines for a config file or a batch script.
    Config,
}

impl Fix {
    /// The id of the fix that enlarges a running container's mount.
    pub const GROW: &str = "grow";

    pub fn new(id: &'static str, summary: impl Into<String>) -> Self {
        Self { id, summary: summary.into(), snippet: None, language: None, needs_admin: false }
    }

    pub fn paste(self, language: Language, snippet: impl Into<String>) -> Self {
        Self { snippet: Some(snippet.into()), language: Some(language), ..self }
    }

    pub fn shell(self, snippet: impl Into<String>) -> Self {
        self.paste(Language::Shell, snippet)
    }

    pub fn python(self, snippet: impl Into<String>) -> Self {
        self.paste(Language::Python, snippet)
    }

    pub fn by_admin(self) -> Self {
        Self { needs_admin: true, ..self }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct RuledOut {
    pub cause: Cause,
    pub reason: String,
}
