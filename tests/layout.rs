//! Holds the imports of `src` to one direction. `docs/architecture.md` has the same table.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use regex::Regex;

/// Every module may import these.
const BASE: [&str; 4] = ["text", "paths", "rotating_log", "model"];

/// Each module, and what else it may import.
const LAYERS: [(&str, &str); 18] = [
    ("text", ""),
    ("paths", ""),
    ("rotating_log", ""),
    ("model", ""),
    ("producers", ""),
    ("config", "producers"),
    ("probe", ""),
    ("analysis", "config producers"),
    ("forecast", ""),
    ("incidents", "forecast"),
    ("diagnosis", "config producers analysis forecast incidents"),
    ("export", "config producers analysis forecast incidents"),
    ("gc", "producers config probe analysis"),
    ("relief", "config probe gc"),
    ("monitor", "producers config probe analysis gc"),
    ("agent", "producers config probe analysis forecast incidents export gc relief monitor"),
    ("run", "producers probe forecast incidents diagnosis"),
    ("cli", "producers config probe analysis forecast incidents diagnosis export gc relief monitor agent run"),
];

/// A module's path from the crate's root, such as `probe::bpf::hits`.
type Module = Vec<String>;

/// The code of each module, without comments and tests.
fn modules() -> BTreeMap<Module, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let comment = Regex::new(r"(?m)^\s*//.*").unwrap();
    let inline_tests = Regex::new(r"(?s)#\[cfg\(test\)\]\nmod \w+ \{.*").unwrap();
    let mut modules = BTreeMap::new();
    for path in glob::glob(&format!("{}/**/*.rs", glob::Pattern::escape(root.to_str().unwrap()))).unwrap() {
        let path = path.unwrap();
        let name = path.strip_prefix(&root).unwrap().with_extension("");
        let module: Module =
            name.iter().map(|part| part.to_str().unwrap().into()).filter(|part| part != "mod").collect();
        let code = fs::read_to_string(path).unwrap();
        modules.insert(module, comment.replace_all(&inline_tests.replace(&code, ""), "").into_owned());
    }
    let test_only = Regex::new(r"#\[cfg\(test\)\]\n(?:pub\S* )?mod (\w+);").unwrap();
    let mut left_out = vec![vec!["lib".to_owned()], vec!["main".to_owned()], vec!["fuzz".to_owned()]];
    for (module, code) in &modules {
        left_out.extend(test_only.captures_iter(code).map(|found| [&module[..], &[found[1].into()]].concat()));
    }
    modules.retain(|module, _| !left_out.iter().any(|prefix| module.starts_with(prefix)));
    assert!(modules.len() > 100, "found only {} modules", modules.len());
    modules
}

/// The paths from the crate's root that the code names through `crate::` or `super::`.
fn imports(module: &Module, code: &str) -> Vec<Module> {
    let path = Regex::new(r"\b((?:crate|super)(?:::\w+)*)(?:::\{([^;]*)\};)?").unwrap();
    let nested_list = Regex::new(r"::\{[^}]*\}").unwrap();
    let mut imports = Vec::new();
    for found in path.captures_iter(code) {
        let list = nested_list.replace_all(found.get(2).map_or("", |list| list.as_str()), "");
        for item in list.split(',') {
            let mut import = module.clone();
            for part in found[1].split("::").chain(item.trim().split("::")) {
                match part {
                    "crate" => import.clear(),
                    "super" => drop(import.pop()),
                    "" | "self" => {}
                    name => import.push(name.into()),
                }
            }
            imports.push(import);
        }
    }
    imports
}

#[test]
fn each_module_imports_only_what_its_layer_allows() {
    let mut violations = BTreeSet::new();
    for (module, code) in modules() {
        let layer = LAYERS.iter().position(|(name, _)| *name == module[0]).expect("a new module needs a row in LAYERS");
        let base_above = LAYERS[..layer].iter().map(|(name, _)| *name).filter(|name| BASE.contains(name));
        let allowed = Vec::from_iter(LAYERS[layer].1.split(' ').chain(base_above).chain([&*module[0]]));
        for import in imports(&module, &code) {
            if import.first().is_some_and(|top| !allowed.contains(&top.as_str())) {
                violations.insert(format!("{} imports {}", module.join("::"), import.join("::")));
            }
        }
    }
    assert!(violations.is_empty(), "{violations:#?}");
}

/// A module and its parent may use each other, since the parent declares it.
#[test]
fn no_modules_of_one_folder_import_each_other_in_a_cycle() {
    let modules = modules();
    let mut edges = BTreeSet::new();
    for (module, code) in &modules {
        for import in imports(module, code) {
            let common = module.iter().zip(&import).take_while(|(a, b)| a == b).count();
            if let (Some(from), Some(to)) = (module.get(..=common), import.get(..=common))
                && modules.contains_key(to)
            {
                edges.insert((from.join("::"), to.join("::")));
            }
        }
    }
    assert!(edges.len() > 100, "found only {} imports", edges.len());
    // An edge whose start nothing imports, or whose end imports nothing, is in no cycle.
    loop {
        let before = edges.clone();
        edges.retain(|(from, to)| before.iter().any(|edge| edge.1 == *from) && before.iter().any(|edge| edge.0 == *to));
        if edges.len() == before.len() {
            break;
        }
    }
    assert!(edges.is_empty(), "{edges:#?}");
}

#[test]
fn diagnosis_reads_no_file_variable_or_clock() {
    let io = Regex::new(r"\b(fs|env|rustix|unistd)::|process::Command|File::|::now\(\)|io::std(in|out|err)").unwrap();
    for (module, code) in modules().iter().filter(|(module, _)| module[0] == "diagnosis") {
        assert_eq!(io.find(code).map(|found| found.as_str()), None, "in {}", module.join("::"));
    }
}
