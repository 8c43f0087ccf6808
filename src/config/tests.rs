//! Tests of parsing, of error messages, and that the example and the docs list every key.

use super::*;

const EXAMPLE: &str = include_str!("../../config/config.toml");

/// The example with its commented-out rule and producer switched on.
fn example_in_full() -> String {
    let is_setting =
        |line: &&str| line.starts_with("[[") || line.split_once(" = ").is_some_and(|(key, _)| !key.contains(' '));
    EXAMPLE
        .lines()
        .map(|line| line.strip_prefix("# ").filter(is_setting).unwrap_or(line))
        .collect::<Vec<_>>()
        .join("\n")
}

fn keys(table: &toml::Table, prefix: &str) -> Vec<String> {
    let of_entry = |(key, value): (&String, &toml::Value)| match value
        .as_table()
        .or_else(|| value.as_array()?.first()?.as_table())
    {
        Some(table) => keys(table, &format!("{prefix}{key}.")),
        None => vec![format!("{prefix}{key}")],
    };
    table.iter().flat_map(of_entry).collect()
}

#[test]
fn the_example_lists_exactly_the_defaults() {
    assert_eq!(Config::parse(EXAMPLE).unwrap(), Config::default());
    assert_eq!(keys(&EXAMPLE.parse().unwrap(), ""), keys(&toml::Table::try_from(Config::default()).unwrap(), ""));
}

#[test]
fn the_reference_has_every_key_and_no_other() {
    let docs = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/config.md")).unwrap();
    let mut documented: Vec<_> = docs
        .lines()
        .filter_map(|line| line.strip_prefix("| `")?.split('`').next())
        .filter(|key| key.contains('.'))
        .collect();
    documented.sort_unstable();
    let mut all = keys(&example_in_full().parse().unwrap(), "");
    all.sort();
    assert_eq!(documented, all);
}

#[test]
fn the_settings_in_effect_read_back_the_same() {
    let config = Config::parse(&example_in_full()).unwrap();
    assert_eq!((config.gc.rules.len(), config.producers.len()), (1, 1));
    assert_eq!(Config::parse(&toml::to_string(&config).unwrap()).unwrap(), config);
}

#[test]
fn letter_case_and_other_spellings_give_the_same_config() {
    let expected =
        Config::parse("[gc]\nmode = \"dry-run\"\nmin_age = \"90m\"\nassume_full_view = true\npressure = 0.8").unwrap();
    let written = "[GC]\nMode = 'DRY_RUN'\nmin_age = '1h 30m'\n\"Assume_Full_View\" = true # ‘yes’\npressure = '80%'";
    assert_eq!(Config::parse(written).unwrap(), expected);
}

#[test]
fn a_capital_in_a_key_changes_no_string() {
    for name in ["Ada’s “Run”\u{a0}1\u{200b}*", "Run=True", "[A]"] {
        let config = |action| Config::parse(&format!("[[gc.rules]]\n{action} = 'protect'\nname = '{name}'"));
        assert_eq!(config("Action").unwrap(), config("action").unwrap());
        assert!(config("Action").unwrap().gc.rules[0].name.0[0].to_string() == name);
    }
}

#[test]
fn tables_that_differ_only_in_letter_case_are_one_and_rules_keep_their_order() {
    let config = |[first, second, third]: [&str; 3]| {
        let rules = [first, second, third].into_iter().zip(1..);
        let rules = rules.map(|(table, user)| format!("[[{table}]]\naction = 'protect'\nuser = {user}\n"));
        Config::parse(&format!("[Gc]\nmode = 'off'\n{}", String::from_iter(rules))).unwrap()
    };
    assert_eq!(config(["gc.rules", "GC.Rules", "gc.rules"]), config(["Gc.rules"; 3]));
}

#[test]
fn pasted_characters_are_refused_with_their_line() {
    for (text, expected) in [
        ("[gc]\n\nmode = “off”", "3: the line has curly quotes; use straight ones, in: mode = “off”"),
        ("[gc]\nmode = 'off’\nmin_age = '1m'", "2: the line has curly quotes"),
        ("[gc]\nmode\u{a0}= 'off'", "2: the line has the invisible character U+00A0"),
        ("\u{200b}[gc]", "1: the line has the invisible character U+200B"),
        ("[gc]\nassume_full_view = True", "2: invalid boolean, expected `true`"),
        ("[gc]\nmode = 'off'\nMode = 'enforce'", "3: mode: the key is given twice"),
    ] {
        let message = Config::parse(text).unwrap_err().to_string();
        assert!(message.starts_with(expected), "{text}\ngave: {message}");
    }
}

#[test]
fn a_config_past_a_limit_is_refused_in_a_short_message() {
    // The toml crate limits dotted keys and braces each on their own, and their product overflows the stack.
    let nested = format!("a = {}1{}", format!("{{{}a = ", "a.".repeat(78)).repeat(78), "}".repeat(78));
    let names = format!("[[gc.rules]]\naction = 'protect'\nname = [{}]", "'a',".repeat(100_000));
    for (text, expected) in [
        (nested, "1: brackets are nested more than 8 deep"),
        (format!("\na = {}", "[".repeat(300_000)), "2: brackets are nested more than 8 deep"),
        (names, "3: the config has more than 20,000 values"),
        (format!("[gc]\nmode = '{}'", "x".repeat(300_000)), "2: gc.mode: expected one of"),
        (format!("{} = 1", "x".repeat(300_000)), "unknown key"),
    ] {
        let message = Config::parse(&text).unwrap_err().to_string();
        assert!(message.contains(expected) && message.len() < 2000, "{expected}\ngave: {message:.2000}");
    }
}

#[test]
fn an_error_names_the_line_the_key_and_what_was_expected() {
    for (text, expected) in [
        ("\n[gc]\nmin-age = '1m'", "3: gc.min-age: unknown key; did you mean \"min_age\"?"),
        ("[zzz]", "1: zzz: unknown key; expected one of web, scan, metrics, gc,"),
        ("[gc]\nmode = 'on'", "2: gc.mode: expected one of \"off\", \"dry-run\", \"enforce\", not \"on\""),
        ("[gc]\nmin_age = 10", "2: gc.min_age: 10 has no unit"),
        ("[gc]\nmin_age = true", "2: gc.min_age: expected a duration such as 30s"),
        ("[gc]\nmode = false", "2: gc.mode: expected one of \"off\","),
        ("[gc]\nmax_bytes_per_pass = ['1G']", "2: gc.max_bytes_per_pass: expected a size"),
        ("[[gc.rules]]\naction = 'protect'\nname = true", "3: gc.rules[0].name: expected a string or a list"),
        ("[gc]\npressure = 80", "2: gc.pressure: expected a ratio from 0 to 1, or a percentage"),
        ("[gc]\ninterval = 0", "2: gc.interval: expected more than zero"),
        ("[web]\nlisten_address = 10746", "2: web.listen_address: expected an address such as"),
        ("[web]\nlisten_address = []", "2: web.listen_address: expected at least one address"),
        ("[web]\nconfig_file = 'web.yml'", "2: web.config_file: expected an absolute path"),
        ("[scan]\nextra_mounts = ['scratch']", "2: scan.extra_mounts: expected an absolute path"),
        ("[metrics]\nmax_mounts = -1", "2: metrics.max_mounts: expected a whole number"),
        ("[[gc.rules]]\nuser = 'a'", "1: gc.rules[0]: missing key `action`"),
        ("[[gc.rules]]\naction = 'collect'\nuser = []", "3: gc.rules[0].user: an empty list"),
        (
            "[[gc.rules]]\naction = 'protect'\nmin_age = '1d'",
            "3: gc.rules[0].min_age: a protect rule keeps objects for ever",
        ),
        (
            "[[gc.rules]]\naction = 'protect'\nproducer = 'troch'",
            "3: gc.rules[0].producer: there is no producer \"troch\"; did you mean \"torch\"?",
        ),
        (
            "[[gc.rules]]\naction = 'collect'\nproducer = 'postgresql'",
            "3: gc.rules[0].producer: \"postgresql\" is never collected",
        ),
        ("[[producers]]\nname = 'torch'\npattern = 'a'", "2: producers[0].name: \"torch\" is a built-in"),
        ("[[producers]]\nname = 'a'\npattern = 'a)|(b'", "3: producers[0].pattern: expected a regular expression"),
        ("[[producers]]\nname = 'a'\npattern = 'a(?<pdi>.)'", "3: producers[0].pattern: expected groups named pid"),
        (
            "[[producers]]\nname = 'a'\npattern = 'a'\nmode = 0o644",
            "4: producers[0].mode: expected permissions in quotes",
        ),
    ] {
        let message = Config::parse(text).unwrap_err().to_string();
        assert!(message.starts_with(expected), "{text}\ngave: {message}");
    }
    let unquoted = Config::parse("[gc]\nmode = enforce").unwrap_err().to_string();
    assert!(unquoted.starts_with("2: ") && unquoted.ends_with("in: mode = enforce"), "{unquoted}");
}

#[test]
fn a_rule_or_producer_that_matches_everything_gets_a_warning() {
    let warnings = |text: &str| Config::parse(text).unwrap().warnings();
    assert!(warnings("[[gc.rules]]\naction = 'collect'\nname = '*'")[0].starts_with("rule 1 matches everything"));
    assert!(warnings("[[producers]]\nname = 'all'\npattern = '.*'")[0].contains("matches everything"));
    assert_eq!(warnings("[[gc.rules]]\naction = 'collect'\nname = 'torch_*'"), [""; 0]);
}

#[test]
fn patterns_that_would_cost_too_much_are_refused_and_one_large_one_is_not() {
    let producers = |count: usize, pattern: &str| {
        String::from_iter(
            (0..count).map(|number| format!("[[producers]]\nname = 'p{number}'\npattern = '{pattern}'\n")),
        )
    };
    let rule = |names: &str| format!("[[gc.rules]]\naction = 'protect'\nname = [{names}]");
    for (config, cause) in [
        (producers(1000, r"f_(\w{1,64}_){1,16}"), "size limit"),
        (producers(1000, &"x".repeat(100)), "64 KiB of patterns"),
        (producers(1, r"(?iu)[\w\W]"), "flags u and i"),
        (rule(&"'a',".repeat(1001)), "at most 1000 names"),
        (rule(&format!("'{}'", "*a".repeat(9))), "8 stars"),
    ] {
        assert!(Config::parse(&config).is_err_and(|error| error.to_string().contains(cause)), "{cause}");
    }
    assert!(Config::parse(&producers(1, r"(?u)feeder_\w{8}")).is_ok());
}
