//! Keeps `docs/errors.md` in step with the table and the fixes.

use std::collections::BTreeSet;
use std::fmt::Write;

use crate::diagnosis::log::{Message, Role, table};
use crate::diagnosis::{Evidence, Fix, FixContext, Language, advice};
use crate::model::Cause;

/// What follows this line is generated.
const MARK: &str = "<!-- The rest is made from src/diagnosis: UPDATE_DOCS=1 cargo test errors_page -->\n";

#[test]
fn errors_page_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/errors.md");
    let page = std::fs::read_to_string(path).unwrap();
    let wanted = format!("{}{MARK}{}", page.split_once(MARK).unwrap().0, generated());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(path, wanted).unwrap();
    }
    assert!(page == wanted, "docs/errors.md is out of date; run: UPDATE_DOCS=1 cargo test errors_page");
}

fn generated() -> String {
    let messages = || table().iter().filter(|message| message.role < Role::Unknown);
    let mut page = String::from("\n## Errors\n");
    let mut programs = Vec::new();
    for message in messages() {
        if !programs.contains(&&message.program) {
            programs.push(&message.program);
        }
    }
    programs.sort_by_key(|&program| program == "Any program");
    for program in programs {
        writeln!(page, "\n### {program}\n\n| text | cause | meaning |\n| --- | --- | --- |").unwrap();
        page.extend(messages().filter(|message| &message.program == program).map(row));
    }
    page.push_str("\n## Causes\n");
    let causes: BTreeSet<Cause> = messages().flat_map(Message::causes).map(|(cause, _)| cause).collect();
    page.extend(causes.into_iter().filter_map(section));
    page
}

fn row(message: &Message) -> String {
    let code = |text: &str| if text.contains('`') { format!("`` {text} ``") } else { format!("`{text}`") };
    let lines = message.example.lines().filter(|line| !line.trim_start().starts_with("File "));
    let texts = Vec::from_iter(lines.map(|line| code(line.trim())));
    let name = |cause: Cause| match advice::summary(cause) {
        Some(_) => format!("[{0}](#{0})", cause.as_str()),
        None => cause.as_str().into(),
    };
    let causes = Vec::from_iter(message.causes().map(|(cause, _)| name(cause)));
    let causes = if message.role == Role::Symptom { "a symptom".into() } else { causes.join(", ") };
    let fix = message.fix.as_ref().map_or(String::new(), |fix| {
        match fix.shell.as_ref().or(fix.python.as_ref()).or(fix.yaml.as_ref()) {
            Some(snippet) => format!(" {}: {}", fix.summary, code(&snippet.replace('\n', "; "))),
            None => format!(" {}.", fix.summary),
        }
    });
    let between = if message.example.starts_with(' ') { " … " } else { "<br>" };
    format!("| {} | {causes} | {}{fix} |\n", texts.join(between), message.meaning)
}

fn section(cause: Cause) -> Option<String> {
    let mut text = format!("\n### {}\n\n{}\n", cause.as_str(), advice::summary(cause)?);
    if let Some(check) = advice::check(cause, &[]) {
        writeln!(text, "\n{}: `{}`", check.summary, check.command).unwrap();
    }
    text.push('\n');
    text.extend(FixContext::new(&Evidence::default()).fixes(cause).iter().map(item));
    for (index, advice) in advice::will_not_help(cause).iter().enumerate() {
        writeln!(text, "{}- {advice}", if index == 0 { "\nWhat will not help:\n\n" } else { "" }).unwrap();
    }
    Some(text)
}

fn item(fix: &Fix) -> String {
    let language = match fix.language {
        Some(Language::Python) => "python",
        Some(Language::Yaml) => "yaml",
        _ => "sh",
    };
    match &fix.snippet {
        None => format!("1. {}.\n", fix.summary),
        Some(snippet) if !snippet.contains('\n') => format!("1. {}: `{snippet}`\n", fix.summary),
        Some(snippet) => {
            format!("1. {}:\n   ```{language}\n   {}\n   ```\n", fix.summary, snippet.replace('\n', "\n   "))
        }
    }
}
