use super::messages::table;
use super::*;

fn scan(text: &str) -> Log {
    let mut scanner = LogScanner::new();
    scanner.feed(text.as_bytes());
    scanner.log()
}

fn ids(log: &Log) -> Vec<&'static str> {
    log.sightings.iter().map(|sighting| sighting.message.id.as_str()).collect()
}

/// An example has a spelling on each line, unless it is a traceback, which starts indented.
fn examples(message: &Message) -> Vec<&str> {
    if message.example.starts_with(' ') { vec![&message.example] } else { message.example.lines().collect() }
}

#[test]
fn every_example_is_its_own_entry() {
    let mut wrong = Vec::new();
    for message in table() {
        message.text.iter().for_each(|pattern| assert!(pattern.anchored().captures_len() > 0));
        for example in examples(message) {
            let log = scan(example);
            let first = log.sightings.iter().min_by_key(|sighting| sighting.role);
            if !log.hints.contains(message.id.as_str()) && first.is_none_or(|first| first.message.id != message.id) {
                wrong.push(format!("{}: {:?} in {example}", message.id, ids(&log)));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
