//! Seeded properties of each parser that this project wrote. `ROUNDS=1000000` runs them for longer,
//! and `SEED=n` from another seed.

mod lenient;

use fastrand::Rng;
use lenient::Process;
use operator_core::{
    json::{
        self,
        raw::{Lines, Page, RawObject, WatchLine},
    },
    name::OperatorName,
    object::{
        Object,
        kopf::{Kopf, KopfKeys},
    },
    planner::{Handler, HandlerKind, Rules, Step},
    stored::record::{Found, Record},
    syntax::{path::FieldPath, selector::Selector},
};
use serde_json::{Value, json};

/// Calls `round`, which says whether its input was accepted. Both answers must be common.
fn rounds(mut round: impl FnMut(&mut Rng) -> bool) {
    let variable =
        |name, default| std::env::var(name).map_or(default, |text| text.parse::<u64>().unwrap());
    let (count, mut rng) = (variable("ROUNDS", 3000), Rng::with_seed(variable("SEED", 15)));
    let accepted = (0..count).filter(|_| round(&mut rng)).count() as u64;
    assert!(
        (count / 20..count - count / 20).contains(&accepted),
        "{accepted} of {count} were accepted"
    );
}

fn pieces(rng: &mut Rng, of: &[&str], most: usize) -> String {
    (0..rng.usize(..=most)).map(|_| *rng.choice(of).unwrap()).collect()
}

fn damaged(rng: &mut Rng, text: &str) -> String {
    let mut chars: Vec<_> = text.chars().collect();
    for _ in 0..rng.u8(..3) {
        let place = rng.usize(..=chars.len());
        match rng
            .choice(['{', '}', '[', ']', ',', ':', '"', '\\', ' ', '1', 'n', '-', 'é', '.'])
            .filter(|_| rng.bool())
        {
            Some(inserted) => chars.insert(place, inserted),
            None => drop(chars.drain(place..chars.len().min(place + 1))),
        }
    }
    chars.into_iter().collect()
}

fn any_json(rng: &mut Rng, depth: u8) -> Value {
    let text = |rng: &mut Rng| {
        pieces(rng, &["a", "metadata", "\"", "\\", "\n", "é", "😀", "}", "\u{1}"], 3)
    };
    match rng.u8(..if depth == 0 { 5 } else { 8 }) {
        0 => Value::Null,
        1 => rng.bool().into(),
        2 => rng.i64(..).into(),
        3 => (rng.f64() * 10_f64.powi(rng.i32(-30..30))).into(),
        4 => text(rng).into(),
        5 => (0..rng.u8(..4)).map(|_| any_json(rng, depth - 1)).collect(),
        _ => (0..rng.u8(..4)).map(|_| (text(rng), any_json(rng, depth - 1))).collect(),
    }
}

fn any_object(rng: &mut Rng) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "K",
        "metadata": {"name": "n", "more": any_json(rng, 1)},
        "spec": any_json(rng, 3),
    })
}

#[test]
fn raw_json_is_read_as_serde_json_reads_it() {
    rounds(|rng| {
        let object = any_object(rng);
        let whole = if rng.bool() { format!("{object:#}") } else { object.to_string() };
        let compact = RawObject::parse(whole.as_bytes()).unwrap().compact("v1", "K");
        assert_eq!(serde_json::from_slice::<Value>(&compact).unwrap(), object);
        let page = format!(r#"{{"items":[{whole},{whole}],"metadata":{{"resourceVersion":"1"}}}}"#);
        assert_eq!(Page::parse(page.as_bytes()).unwrap().items[1].compact("v1", "K"), compact);

        let text = damaged(rng, &whole);
        let expected = serde_json::from_str::<Value>(&text).ok();
        assert_eq!(json::parse(&text), expected, "{text}");
        if let Some(expected) = expected.as_ref().filter(|it| it["metadata"].is_object()) {
            assert_eq!(
                RawObject::parse(text.as_bytes()).unwrap().meta("name"),
                expected["metadata"]["name"].as_str().unwrap_or("")
            );
            assert_eq!(Object::parse(text.as_bytes()).value(), expected, "{text}");
        }
        expected.is_some()
    });
}

#[test]
fn a_watch_gives_the_same_events_wherever_its_chunks_end() {
    rounds(|rng| {
        let objects: Vec<_> = (0..rng.u8(1..5)).map(|_| any_object(rng)).collect();
        let stream: String = objects
            .iter()
            .map(|it| format!("{}\n", json!({"type": "ADDED", "object": it})))
            .collect();
        let is_whole = rng.bool();
        let sent =
            &stream.as_bytes()[..if is_whole { stream.len() } else { rng.usize(..stream.len()) }];
        let (mut lines, mut rest, mut read) = (Lines::default(), sent, Vec::new());
        while !rest.is_empty() {
            let chunk = rest.split_off(..rng.usize(..=rest.len().min(300))).unwrap();
            for line in lines.split(chunk) {
                read.push(
                    json::parse(WatchLine::parse(&line).unwrap().object.compact("v1", "K"))
                        .unwrap(),
                );
            }
        }
        assert_eq!(read, objects[..sent.iter().filter(|byte| **byte == b'\n').count()]);
        assert_eq!(lines.pending(), sent.rsplit(|byte| *byte == b'\n').next().unwrap().len());
        is_whole
    });
}

#[test]
fn a_record_that_is_read_is_written_back_without_loss() {
    const UID: &str = "11111111-2222-3333-4444-555555555555";
    rounds(|rng| {
        let step = any_json(rng, 2).to_string();
        let text =
            damaged(rng, &include_str!("records/format-1.json").replace("\"snap-1\"", &step));
        let Found::Own(record) = Record::decode(&text, UID) else { return false };
        assert_eq!(Record::decode(&record.encode(UID), UID), Found::Own(record), "{text}");
        true
    });
}

#[test]
fn kopfs_annotations_are_adopted_with_a_readable_record_or_hold_the_object() {
    let operator = OperatorName::new("op.example.com").unwrap();
    let handlers =
        ["create_fn", "second"].map(|name| Handler::new(name, HandlerKind::Create, None));
    let rules = &Rules {
        kopf: KopfKeys::new(&Kopf::default(), &operator).ok(),
        ..Rules::new(operator, handlers.into())
    };
    let samples = [
        include_str!("kopf-objects/mid-retry-subhandlers.json"),
        include_str!("kopf-objects/handled.json"),
    ];
    let samples = samples.map(|sample| json::parse(sample).unwrap());
    rounds(|rng| {
        let mut value = rng.choice(&samples).unwrap().clone();
        for text in value["metadata"]["annotations"].as_object_mut().unwrap().values_mut() {
            *text = damaged(rng, text.as_str().unwrap()).into();
        }
        value["metadata"]["annotations"]["example.com/note"] = "a user's".into();
        value["status"]["second/a"] = any_json(rng, 2);
        let object = Object::from(value);
        let mut process = Process::new(rules);
        match process.step(&object) {
            Step::Write(write) => {
                let written = write.patch["metadata"]["annotations"].as_object().unwrap();
                assert!(!written.contains_key("example.com/note"));
                let record = written.get("op.example.com/record").and_then(Value::as_str);
                assert!(record.is_none_or(|record| matches!(
                    Record::decode(record, object.uid()),
                    Found::Own(_)
                )));
                true
            }
            // All that was kopf's may be past recognising.
            Step::Run(_) => false,
            _ => {
                assert_eq!(process.notices[0].reason.as_str(), "KopfStateUnreadable");
                false
            }
        }
    });
}

#[test]
fn a_selector_means_the_same_once_printed() {
    const PIECES: [&str; 16] = [
        "a",
        "a",
        "b",
        "x.io/c",
        "=1",
        "==2",
        "!=1",
        "=",
        "!",
        ",",
        ",",
        " in (1,2)",
        " notin (2)",
        " ",
        "(",
        "é",
    ];
    rounds(|rng| {
        let text = pieces(rng, &PIECES, 5);
        let Ok(selector) = Selector::for_labels(&text) else { return false };
        let again = Selector::for_labels(&selector.to_string()).unwrap();
        for _ in 0..8 {
            let [a, others] =
                [(); 2].map(|()| rng.choice([None, Some(""), Some("1"), Some("2")]).unwrap());
            let lookup = |key: &str| if key == "a" { a } else { others };
            assert_eq!(again.matches(lookup), selector.matches(lookup), "{text}");
            let by_term = text
                .split(',')
                .all(|term| Selector::for_labels(term).is_ok_and(|term| term.matches(lookup)));
            assert!(text.contains('(') || by_term == selector.matches(lookup), "{text}");
        }
        true
    });
}

#[test]
fn a_field_path_is_the_same_once_printed() {
    const PIECES: [&str; 12] =
        ["spec", "a", "a", ".", ".", "[", "]", "\"", "[\"x.io/b\"]", "\\", " ", "é"];
    rounds(|rng| {
        let path =
            FieldPath::of((0..rng.u8(1..4)).map(|_| format!("k{}", pieces(rng, &PIECES, 3))));
        assert_eq!(path.to_string().parse::<FieldPath>().ok().as_ref(), Some(&path), "{path}");
        assert_eq!(path.get(&path.nest(json!(1))), Some(&json!(1)));
        let Ok(parsed) = pieces(rng, &PIECES, 5).parse::<FieldPath>() else { return false };
        assert_eq!(parsed.to_string().parse::<FieldPath>().ok(), Some(parsed));
        true
    });
}
