//! Checks the dashboards' JSON: the rules of Grafana's dashboard-linter, the layout and the links.

use std::collections::BTreeSet;
use std::process::Command;

use regex::Regex;
use serde_json::{Value, json};

use crate::dashboard::{Dashboard, fill_variables, selectors};
use crate::support::tools;
use crate::{assert_passes, list, repository, rules, text, yaml};

/// The units in use. Add a unit only after finding its id in Grafana's list.
const UNITS: &str = "binBps bytes dateTimeFromNow locale none opm percent percentunit s short string";

fn datasource() -> Value {
    json!({"type": "prometheus", "uid": "${datasource}"})
}

#[test]
fn variables_choose_the_data_source_job_and_instance() {
    for dashboard in Dashboard::all() {
        let [source, queried @ ..] = dashboard.variables() else { panic!("{} has no variables", dashboard.name) };
        assert_eq!(
            *source,
            json!({"name": "datasource", "label": "Data source", "type": "datasource", "query": "prometheus"})
        );
        let names: Vec<_> =
            queried.iter().map(|variable| (text(&variable["name"]), text(&variable["label"]))).collect();
        assert_eq!(names[..2], [("job", "Job"), ("instance", "Instance")]);
        for variable in queried {
            let settings = ["type", "datasource", "multi", "allValue", "refresh"].map(|key| &variable[key]);
            assert_eq!(json!(settings), json!(["query", datasource(), true, ".+", 2]), "{variable}");
        }
    }
}

#[test]
fn dashboards_need_no_edit_on_import() {
    let variable = Regex::new(r"\$\{?([A-Za-z]\w*)").unwrap();
    for dashboard in Dashboard::all() {
        assert_eq!(dashboard.json["uid"], format!("shmwarden-{}", dashboard.name));
        assert_eq!(dashboard.json["editable"], false);
        // Grafana 10.0 is at 38. Later versions migrate upward, and none migrates down.
        assert_eq!(dashboard.json["schemaVersion"], 38);
        assert!(dashboard.json["id"].is_null() && dashboard.json["__inputs"].is_null());
        for used in variable.captures_iter(&dashboard.json.to_string()) {
            assert!(
                dashboard.variables().iter().any(|variable| variable["name"] == used[1]),
                "{} is not defined",
                &used[0]
            );
        }
        for element in dashboard.panels().chain(dashboard.annotations()) {
            assert_eq!(element["datasource"], datasource(), "{element}");
        }
    }
}

#[test]
fn panels_have_a_title_a_description_units_and_queries() {
    for dashboard in Dashboard::all() {
        for panel in dashboard.panels() {
            let title = text(&panel["title"]);
            assert!(!title.is_empty() && !text(&panel["description"]).is_empty(), "{panel}");
            let properties =
                list(&panel["fieldConfig"]["overrides"]).iter().flat_map(|field| list(&field["properties"]));
            let overridden = properties.filter(|property| property["id"] == "unit").map(|property| &property["value"]);
            for unit in overridden.chain([&panel["fieldConfig"]["defaults"]["unit"]]) {
                assert!(UNITS.split(' ').any(|known| unit == known), "{title} has the unit {unit}");
            }
            let ids: BTreeSet<_> = list(&panel["targets"]).iter().map(|target| text(&target["refId"])).collect();
            assert!(!ids.is_empty() && ids.len() == list(&panel["targets"]).len(), "{title}");
        }
    }
}

#[test]
fn queries_follow_the_variables_and_take_rates_of_counters() {
    let lint = yaml("dashboards/.lint");
    for dashboard in Dashboard::all() {
        for query in dashboard.queries() {
            for (metric, matchers) in selectors(query.expr) {
                for label in ["job", "instance"] {
                    let exceptions = list(&lint["exclusions"][format!("target-{label}-rule")]["entries"]);
                    let excused = metric.starts_with("DCGM_") && exceptions.contains(&json!({"panel": query.title}));
                    assert!(
                        excused || matchers.contains(&format!("{label}=~\"${label}\"")),
                        "{metric} in {}",
                        query.title
                    );
                }
                let rate = format!("rate({metric}{{{matchers}}}[$__rate_interval])");
                // The evidence of a dry run is the total since the agent started.
                let needs_rate = metric.ends_with("_total") && !query.title.starts_with("Dry run");
                assert_eq!(query.expr.contains(&rate), needs_rate, "{metric} in {}", query.title);
            }
            assert_eq!(query.expr.matches("rate(").count(), query.expr.matches("[$__rate_interval]").count());
        }
    }
}

#[test]
fn queries_are_valid_promql() {
    let Some(promtool) = tools::program("promtool") else { return };
    let dashboards = Dashboard::all();
    let queries = dashboards.iter().flat_map(Dashboard::queries).enumerate();
    let rules = queries
        .map(|(index, query)| json!({"record": format!("query{index}"), "expr": fill_variables(query.expr, ".+")}));
    let file = tempfile::NamedTempFile::new().unwrap();
    serde_json::to_writer(&file, &json!({"groups": [{"name": "queries", "rules": rules.collect::<Vec<_>>()}]}))
        .unwrap();
    assert_passes(Command::new(promtool).args(["check", "rules"]).arg(file.path()));
}

#[test]
fn the_recording_rules_pass_their_cases() {
    let Some(promtool) = tools::program("promtool") else { return };
    assert_passes(Command::new(promtool).args(["test", "rules"]).arg(repository("tests/dashboards/recording.yml")));
}

#[test]
fn panels_have_unique_ids_and_do_not_overlap() {
    for dashboard in Dashboard::all() {
        let (mut ids, mut cells) = (BTreeSet::new(), BTreeSet::new());
        for panel in list(&dashboard.json["panels"]) {
            let title = &panel["title"];
            assert!(ids.insert(panel["id"].as_u64().unwrap()), "{title} repeats an id");
            assert!(
                list(&panel["panels"]).is_empty(),
                "the row {title} is collapsed, which hides its panels from these tests"
            );
            let [x, y, width, height] = ["x", "y", "w", "h"].map(|key| panel["gridPos"][key].as_u64().unwrap());
            assert!(width > 0 && height > 0 && x + width <= 24, "{title} is off the grid");
            for cell in (x..x + width).flat_map(|x| (y..y + height).map(move |y| (x, y))) {
                assert!(cells.insert(cell), "{title} overlaps another panel");
            }
        }
    }
}

#[test]
fn tables_sort_and_style_columns_that_they_have() {
    for dashboard in Dashboard::all() {
        for table in dashboard.panels().filter(|panel| panel["type"] == "table") {
            let names = list(&table["transformations"]).last().unwrap()["options"]["renameByName"].as_object().unwrap();
            let matchers = list(&table["fieldConfig"]["overrides"]).iter().map(|field| &field["matcher"]);
            let styled = matchers.filter(|matcher| matcher["id"] == "byName").map(|matcher| &matcher["options"]);
            for column in styled.chain([&table["options"]["sortBy"][0]["displayName"]]) {
                assert!(names.values().any(|name| name == column), "{} has no column {column}", table["title"]);
            }
            // Grafana adds the query's id to the column's name only when the table has several queries.
            let targets = list(&table["targets"]);
            for target in targets {
                let column =
                    if targets.len() == 1 { "Value".into() } else { format!("Value #{}", text(&target["refId"])) };
                assert!(names.contains_key(&column), "{} does not name {column}", table["title"]);
            }
        }
    }
}

#[test]
fn the_fleet_and_the_node_link_to_each_other() {
    let [fleet, node] = ["fleet", "node"].map(|name| Dashboard::named(name).json);
    let to_node = format!("/d/{}?var-instance=${{__value.raw", text(&node["uid"]));
    for title in ["Limits at risk, soonest first", "Nodes, fullest first"] {
        let table = list(&fleet["panels"]).iter().find(|panel| panel["title"] == title).unwrap();
        assert!(table["fieldConfig"].to_string().contains(&to_node), "{title}");
    }
    assert!(text(&node["links"][0]["url"]).starts_with(&format!("/d/{}?", text(&fleet["uid"]))));
}

#[test]
fn the_fleet_reads_no_series_that_multiplies_with_workloads() {
    let recorded = rules::rules("config/recording.yml");
    for query in Dashboard::named("fleet").queries() {
        for (metric, _) in selectors(query.expr) {
            let is_bounded = ["up", "shmwarden_incident_timestamp_seconds"].contains(&metric.as_str())
                || metric.starts_with("DCGM_");
            assert!(is_bounded || recorded.iter().any(|rule| rule["record"] == metric), "{metric} in {}", query.title);
        }
    }
}
