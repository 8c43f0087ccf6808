//! Reads the dashboards in `dashboards/`.

use regex::Regex;
use serde_json::Value;

use crate::{list, read, repository, text};

pub struct Dashboard {
    /// The file's name without `.json`.
    pub name: String,
    pub json: Value,
}

pub struct Query<'a> {
    /// The title of its panel, or the name of its annotation.
    pub title: &'a str,
    pub expr: &'a str,
}

impl Dashboard {
    pub fn all() -> Vec<Self> {
        let files = glob::glob(repository("dashboards/*.json").to_str().unwrap()).unwrap().map(Result::unwrap);
        let all: Vec<_> = files.map(|path| Self::named(path.file_stem().unwrap().to_str().unwrap())).collect();
        assert!(!all.is_empty());
        all
    }

    pub fn named(name: &str) -> Self {
        Self { name: name.to_owned(), json: serde_json::from_str(&read(format!("dashboards/{name}.json"))).unwrap() }
    }

    /// The panels, without the row headings.
    pub fn panels(&self) -> impl Iterator<Item = &Value> {
        list(&self.json["panels"]).iter().filter(|panel| panel["type"] != "row")
    }

    pub fn variables(&self) -> &[Value] {
        list(&self.json["templating"]["list"])
    }

    pub fn annotations(&self) -> &[Value] {
        list(&self.json["annotations"]["list"])
    }

    pub fn queries(&self) -> Vec<Query<'_>> {
        let of_panels =
            self.panels().flat_map(|panel| list(&panel["targets"]).iter().map(|target| (&panel["title"], target)));
        let of_annotations = self.annotations().iter().map(|annotation| (&annotation["name"], annotation));
        of_panels
            .chain(of_annotations)
            .map(|(title, query)| Query { title: text(title), expr: text(&query["expr"]) })
            .collect()
    }
}

/// The query as Grafana sends it with this choice of `instance`, and all mounts.
pub fn fill_variables(expr: &str, instance: &str) -> String {
    let chosen = [("$job", "shmwarden"), ("$instance", instance), ("$mount", ".+")];
    let built_in = [("$__rate_interval", "1m"), ("$__range", "1h")];
    chosen.iter().chain(&built_in).fold(expr.to_owned(), |expr, (variable, value)| expr.replace(variable, value))
}

/// Each metric that a query reads, with the text between its braces.
pub fn selectors(expr: &str) -> Vec<(String, String)> {
    let selector = Regex::new(r"\b(up\b|DCGM_\w+|[\w:]*shmwarden_[\w:]+)(?:\{([^}]*)\})?").unwrap();
    let matchers = |found: &regex::Captures| found.get(2).map_or("", |matchers| matchers.as_str()).to_owned();
    selector.captures_iter(expr).map(|found| (found[1].to_owned(), matchers(&found))).collect()
}
