//! Compiles each dashboard as a TypeScript literal of the types in Grafana's `@grafana/schema`.
//!
//! These tests need npm packages. `tests/alerts/grafana-types/check` installs the packages and runs the tests.

use std::process::Command;

use serde_json::{Value, json};

use crate::dashboard::Dashboard;
use crate::{assert_passes, list, read, repository, text};

/// A command that type-checks `source` in `folder`. `version` names a `@grafana/schema` entry of package.json.
fn compiler(version: &str, source: &str, folder: &tempfile::TempDir) -> Command {
    let modules = repository("tests/alerts/grafana-types/node_modules");
    let package = modules.join(version);
    assert!(package.is_dir(), "Grafana's types are not installed: run tests/alerts/grafana-types/check");
    let paths = json!({
        "@grafana/schema": [package.join("dist/index.d.ts"), package.join("dist/types/index.d.ts")],
        "@grafana/schema/*": [package.join("*")],
        "grafana-10/*": [modules.join("grafana-10/*")],
    });
    let options = json!({
        "strict": true, "noEmit": true, "skipLibCheck": true, "types": [], "lib": ["es2020"],
        "module": "esnext", "moduleResolution": "bundler", "paths": paths,
    });
    let types = read("tests/alerts/grafana-types/types.ts");
    std::fs::write(folder.path().join("check.ts"), types + source).unwrap();
    std::fs::write(folder.path().join("tsconfig.json"), json!({"compilerOptions": options}).to_string()).unwrap();
    let mut command = Command::new("node");
    command.arg(modules.join("typescript/bin/tsc")).current_dir(folder);
    command
}

/// One statement for the dashboard and one for each panel, so that an error points at the panel.
fn statements(dashboard: &Value) -> String {
    let mut without_panels = dashboard.clone();
    without_panels["panels"] = json!([]);
    let panels =
        list(&dashboard["panels"]).iter().map(|panel| format!("check<Panels['{}']>({panel});\n", text(&panel["type"])));
    format!("check<Dashboard>({without_panels});\n{}", panels.collect::<String>())
}

#[test]
#[ignore = "needs npm: run tests/alerts/grafana-types/check"]
fn dashboards_have_the_types_of_grafana_10_and_13() {
    let source: String = Dashboard::all().iter().map(|dashboard| statements(&dashboard.json)).collect();
    for version in ["grafana-10", "grafana-13"] {
        let folder = tempfile::tempdir().unwrap();
        assert_passes(&mut compiler(version, &source, &folder));
    }
}

#[test]
#[ignore = "needs npm: run tests/alerts/grafana-types/check"]
fn the_types_refuse_broken_dashboards() {
    let node = Dashboard::named("node").json.to_string();
    let mistakes = [
        (r#""graphTooltip""#, r#""graphToolTip""#),
        (r#""type":"query""#, r#""type":"queried""#),
        (r#""colorMode":"value""#, r#""colorMode":"loud""#),
        (r#""fillOpacity""#, r#""fillOpaque""#),
        (r#""showHeader""#, r#""showHead""#),
        (r#""legendFormat""#, r#""legendText""#),
        (r#""mode":"absolute""#, r#""mode":"relative""#),
        (r#""type":"color-text""#, r#""type":"colour-text""#),
    ];
    let broken =
        mistakes.map(|(right, wrong)| statements(&serde_json::from_str(&node.replacen(right, wrong, 1)).unwrap()));
    let folder = tempfile::tempdir().unwrap();
    let output = compiler("grafana-13", &broken.concat(), &folder).output().unwrap();
    let errors = String::from_utf8(output.stdout).unwrap();
    for (_, wrong) in mistakes {
        let word = wrong.rsplit(':').next().unwrap();
        assert!(errors.contains(word), "{wrong} passed:\n{errors}");
    }
}
