//! Compiles each dashboard as a TypeScript literal of the types in Grafana's `@grafana/schema`.

use std::process::Command;

use serde_json::{Value, json};

use crate::dashboard::Dashboard;
use crate::support::{sandbox, tools};
use crate::{assert_passes, list, read, repository, text};

/// The compiler for `source`, with `@grafana/schema` at one of the versions in package.json.
fn compiler(version: &str, source: &str, folder: &tempfile::TempDir) -> Option<Command> {
    let mut command = Command::new(tools::program("node")?);
    let modules = repository("tests/alerts/grafana-types/node_modules");
    let package = modules.join(version);
    if !package.is_dir() {
        sandbox::cannot_run("Grafana's types are not installed: npm ci --prefix tests/alerts/grafana-types");
        return None;
    }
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
    command.arg(modules.join("typescript/bin/tsc")).current_dir(folder);
    Some(command)
}

/// One statement for the dashboard and one for each panel, so that an error points at the panel.
fn statements(dashboard: &Value) -> String {
    let mut frame = dashboard.clone();
    frame["panels"] = json!([]);
    let panels =
        list(&dashboard["panels"]).iter().map(|panel| format!("check<Panels['{}']>({panel});\n", text(&panel["type"])));
    format!("check<Dashboard>({frame});\n{}", panels.collect::<String>())
}

#[test]
fn dashboards_have_the_types_of_grafana_10_and_13() {
    let source: String = Dashboard::all().iter().map(|dashboard| statements(&dashboard.json)).collect();
    for version in ["grafana-10", "grafana-13"] {
        let folder = tempfile::tempdir().unwrap();
        let Some(mut compiler) = compiler(version, &source, &folder) else { return };
        assert_passes(&mut compiler);
    }
}

#[test]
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
    let Some(mut compiler) = compiler("grafana-13", &broken.concat(), &folder) else { return };
    let errors = String::from_utf8(compiler.output().unwrap().stdout).unwrap();
    for (_, wrong) in mistakes {
        let word = wrong.rsplit(':').next().unwrap();
        assert!(errors.contains(word), "{wrong} passed:\n{errors}");
    }
}
