//! The agent's log: one line on standard error for each event.

use std::fmt;
use std::hash::Hash;
use std::time::{Duration, Instant};

use serde_json::json;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;

use crate::model::HashMap;
use crate::{probe, text};

/// A condition is logged again only after it has been absent this long, so one that flaps does not fill the log.
const LOG_AGAIN_AFTER: Duration = Duration::from_secs(3600);

/// A level such as `debug`, or a list such as `warn,shmwarden::export=debug`.
const FILTER_VARIABLE: &str = "SHMWARDEN_LOG";

/// The levels of other exporters.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogLevel {
    Debug,
    Info,
    #[value(alias = "warning")]
    Warn,
    Error,
}

impl From<LogLevel> for Level {
    fn from(level: LogLevel) -> Self {
        match level {
            LogLevel::Debug => Self::DEBUG,
            LogLevel::Info => Self::INFO,
            LogLevel::Warn => Self::WARN,
            LogLevel::Error => Self::ERROR,
        }
    }
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Logfmt,
    Json,
}

/// `level` overrides the level in [`FILTER_VARIABLE`], except for the modules that the variable names.
pub fn start(level: Option<LogLevel>, format: LogFormat) {
    let written = std::env::var(FILTER_VARIABLE).unwrap_or_default();
    let filter = parse_filter(&written);
    let is_valid = filter.is_some();
    let filter = filter.unwrap_or_default();
    let level = level.map(|level| Level::from(level).into()).or(filter.default_level()).unwrap_or(Level::INFO.into());
    let format = LineFormat { format, for_journal: stderr_is_journal() };
    let builder = tracing_subscriber::fmt().with_max_level(Level::TRACE).with_writer(std::io::stderr);
    let subscriber = builder.log_internal_errors(false).event_format(format).finish();
    subscriber.with(filter.with_default(level)).init();
    if !is_valid {
        tracing::warn!("ignoring {FILTER_VARIABLE}={written}: expected error, warn, info, debug or MODULE=LEVEL");
    }
}

fn parse_filter(written: &str) -> Option<Targets> {
    let filter: Targets = if written.is_empty() { Targets::new() } else { written.parse().ok()? };
    // `Targets` would read a misspelt level as the name of a module.
    let names_own_modules = filter.iter().all(|(module, _)| module.starts_with("shmwarden"));
    names_own_modules.then_some(filter)
}

/// `JOURNAL_STREAM` is also inherited by processes whose output goes elsewhere, so compare the device and inode.
fn stderr_is_journal() -> bool {
    let stream = rustix::fs::fstat(std::io::stderr()).map(|stream| format!("{}:{}", stream.st_dev, stream.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

struct LineFormat {
    format: LogFormat,
    for_journal: bool,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for LineFormat {
    fn format_event(&self, _: &FmtContext<'_, S, N>, mut writer: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let (priority, word) = match *event.metadata().level() {
            Level::ERROR => (3, "error"),
            Level::WARN => (4, "warning"),
            Level::INFO => (6, "info"),
            _ => (7, "debug"),
        };
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| message += &format!("{value:?}"));
        // Messages contain names that users choose. Escape them, so that nobody can forge a line.
        let message = text::printable(&message);
        // The journal removes this prefix, so each format is stored as it would be in a file.
        if self.for_journal {
            write!(writer, "<{priority}>")?;
        }
        let (time, level, source) = (probe::now().wall.rfc3339(), event.metadata().level(), event.metadata().target());
        // The keys are those of Prometheus's own programs. logfmt quotes a value as JSON does.
        let quoted = json!(message);
        match self.format {
            LogFormat::Text if self.for_journal => writeln!(writer, "{message}"),
            LogFormat::Text => writeln!(writer, "{time} {word}: {message}"),
            LogFormat::Logfmt => writeln!(writer, "time={time} level={level} source={source} msg={quoted}"),
            LogFormat::Json => {
                writeln!(writer, r#"{{"time":"{time}","level":"{level}","source":"{source}","msg":{quoted}}}"#)
            }
        }
    }
}

/// Remembers which conditions have been logged.
pub struct LogOnce<K>(HashMap<K, Instant>);

impl<K> Default for LogOnce<K> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Eq + Hash> LogOnce<K> {
    /// Call this each time the condition holds. Returns whether to log it now.
    pub fn should_log(&mut self, condition: K) -> bool {
        self.0.retain(|_, last_seen| last_seen.elapsed() < LOG_AGAIN_AFTER);
        self.0.insert(condition, Instant::now()).is_none()
    }
}
