//! The planner on objects as kopf 1.45.2 left them.

mod lenient;

use lenient::Process;
use operator_core::{
    json::patch,
    name::OperatorName,
    object::{
        Object,
        kopf::{Kopf, KopfKeys},
    },
    planner::{Event, Handler, HandlerKind, Outcome, Previous, Rules, Severity, Step},
    redact::Secrecy,
    resource::ResourceId,
};
use serde_json::{Value, json};

fn rules(operator: &str, names: Kopf, creates: &[&str]) -> Rules {
    let mut handlers: Vec<_> =
        creates.iter().map(|name| Handler::new(name, HandlerKind::Create, None)).collect();
    handlers.extend([
        Handler::new("resize", HandlerKind::Update, Some("spec.size".parse().unwrap())),
        Handler { previous: Previous::Object, ..Handler::new("audit", HandlerKind::Update, None) },
        Handler::new("delete_fn", HandlerKind::Delete { optional: false, unmatched: false }, None),
    ]);
    let operator = OperatorName::new(operator).unwrap();
    Rules {
        kopf: Some(KopfKeys::new(&names, &operator).unwrap()),
        ..Rules::new(operator, handlers)
    }
}

/// The handlers that ran and the warnings, the object at rest, and the finalizers after each write.
fn adopt(file: &str, rules: &Rules) -> (String, Value, Vec<Value>) {
    adopt_with(file, json!({}), json!({}), rules)
}

/// The same for the object with `change` merged into it, where somebody merges `reply` into each
/// new state.
fn adopt_with(
    file: &str,
    change: Value,
    reply: Value,
    rules: &Rules,
) -> (String, Value, Vec<Value>) {
    let json =
        std::fs::read(format!("{}/tests/kopf-objects/{file}.json", env!("CARGO_MANIFEST_DIR")))
            .unwrap();
    let mut value = Object::parse(&json).value().clone();
    patch::merge(&mut value, &change);
    let mut object = Object::from(value);
    let mut process = Process::new(rules);
    let (mut ran, mut finalizers) = (Vec::new(), Vec::new());
    for version in 1000..1020 {
        match process.step(&object) {
            Step::Write(write) => {
                let mut value = object.value().clone();
                patch::merge(&mut value, &write.patch);
                patch::merge(&mut value, &reply);
                value["metadata"]["resourceVersion"] = version.to_string().into();
                finalizers.push(value["metadata"]["finalizers"].clone());
                let before = std::mem::replace(&mut object, value.into());
                process.planner(&object).handle(Event::Written { write: &write, before: &before });
            }
            Step::Run(run) => {
                ran.extend(
                    [rules.handlers[run.handler].name.to_string()]
                        .into_iter()
                        .chain(run.steps.keys().map(|step| format!("after {step}"))),
                );
                let outcome = Outcome::default();
                process.planner(&object).handle(Event::Finished {
                    run: &run,
                    seen: &object,
                    outcome,
                });
            }
            _ => {
                ran.extend(
                    process
                        .notices
                        .iter()
                        .filter(|notice| notice.reason.severity() > Severity::Info)
                        .map(|notice| notice.reason.as_str().to_owned()),
                );
                return (ran.join(" "), object.value().clone(), finalizers);
            }
        }
    }
    panic!("{file} never comes to rest");
}

#[test]
fn each_state_runs_what_kopf_had_left_to_do_and_loses_kopfs_marks() {
    let mut rules = rules("op.example.com", Kopf::default(), &["create_fn", "second"]);
    rules.secrecy = Secrecy::new(&ResourceId::new("", "v1", "secrets"), []);
    for (file, wanted) in [
        ("handled", ""),
        ("permanently-failed", ""),
        ("with-finalizer", ""),
        ("builtin-namespace", ""),
        ("builtin-secret", ""),
        ("edited-while-stopped", "resize audit"),
        ("mid-retry", "create_fn"),
        ("mid-retry-subhandlers", "second after a"),
        ("mid-retry-update", "resize audit"),
    ] {
        let (ran, object, finalizers) = adopt(file, &rules);
        assert_eq!(ran, wanted, "{file}");
        assert!(
            finalizers.iter().all(|list| *list == json!(["op.example.com/finalizer"])),
            "{file}"
        );
        let annotations = object["metadata"]["annotations"].to_string();
        assert!(
            !annotations.contains("kopf") && !annotations.contains("ZHVtbXk="),
            "{file}: {annotations}"
        );
    }
    let (ran, _, finalizers) = adopt("being-deleted", &rules);
    assert_eq!((&*ran, finalizers), ("delete_fn", vec![json!([])]));
    assert_eq!(adopt("custom-prefix", &rules).0, "KopfStateUnreadable");
}

#[test]
fn a_finished_handler_under_another_name_holds_creation_until_that_is_settled() {
    let mut rules = rules("op.example.com", Kopf::default(), &["create_fn", "renamed"]);
    assert_eq!(adopt("mid-retry", &rules).0, "create_fn HandlerHeld");
    rules.retired.push("second".into());
    assert_eq!(adopt("mid-retry", &rules).0, "create_fn renamed");
}

#[test]
fn custom_names_are_read_and_a_mark_that_is_also_ours_stays() {
    let names = || {
        Kopf::default()
            .prefix("db.example.com")
            .diff_base_key("last")
            .finalizer("db.example.com/finalizer")
    };
    for (operator, marker) in [("db.example.com", json!("yes")), ("op.example.com", Value::Null)] {
        for (file, wanted) in [("custom-prefix", ""), ("custom-prefix-mid-retry", "create_fn")] {
            let (ran, object, finalizers) = adopt(file, &rules(operator, names(), &["create_fn"]));
            assert_eq!(ran, wanted, "{operator} {file}");
            assert!(
                finalizers.iter().all(|list| *list == json!([format!("{operator}/finalizer")]))
            );
            let annotations = &object["metadata"]["annotations"];
            assert_eq!(
                (
                    &annotations["db.example.com/kopf-managed"],
                    annotations.get("db.example.com/last"),
                    &annotations["note"]
                ),
                (&marker, None, &json!("user"))
            );
        }
    }
    let wrong_key =
        rules("op.example.com", Kopf::default().prefix("db.example.com"), &["create_fn"]);
    assert_eq!(adopt("custom-prefix", &wrong_key).0, "KopfStateUnreadable");
}

fn annotated(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

const BASE: &str = "kopf.zalando.org/last-handled-configuration";
const HANDLED: &str = "{\"spec\":{\"size\":1},\"metadata\":{\"labels\":{\"op\":\"default\"},\"\
                       annotations\":{\"note\":\"user\"}}}\n";

#[test]
fn a_users_json_under_kopfs_prefix_stays_and_a_shortened_twin_goes() {
    let rules = rules(
        "op.example.com",
        Kopf::default().prefix("db.example.com").diff_base_key("last"),
        &["create_fn"],
    );
    let change = annotated(
        json!({"db.example.com/config": "{\"a\":1}\n", "db.example.com/la-1a2B3c": HANDLED}),
    );
    let (ran, object, _) = adopt_with("custom-prefix", change, json!({}), &rules);
    let mut keys: Vec<_> = object["metadata"]["annotations"].as_object().unwrap().keys().collect();
    keys.sort();
    assert_eq!(
        (&*ran, json!(keys)),
        ("", json!(["db.example.com/config", "note", "op.example.com/record"]))
    );
}

#[test]
fn marks_that_come_back_are_left_with_a_warning() {
    let back = json!({"metadata": {"annotations": {BASE: HANDLED}}});
    let (ran, _, writes) = adopt_with(
        "handled",
        json!({}),
        back,
        &rules("op.example.com", Kopf::default(), &["create_fn"]),
    );
    assert_eq!((&*ran, writes.len()), ("KopfStillRunning", 1));
}

#[test]
fn state_under_names_that_were_not_given_never_leads_to_create() {
    let ran = |names: Kopf, annotations| {
        adopt_with(
            "handled",
            annotated(annotations),
            json!({}),
            &rules("op.example.com", names, &["create_fn"]),
        )
        .0
    };
    let split = || Kopf::default().prefix("x.example.com");
    assert_eq!(ran(split(), json!({"x.example.com/kopf-managed": "yes"})), "KopfStateUnreadable");
    assert_eq!(ran(split().diff_base_key(BASE), json!({"x.example.com/kopf-managed": "yes"})), "");
    assert_eq!(ran(split().other_operator("kopf.zalando.org"), json!({})), "create_fn");
    assert_eq!(
        ran(Kopf::default(), json!({BASE: null, "kopf.example.com/last": HANDLED})),
        "KopfStateUnreadable"
    );
}

#[test]
fn an_update_that_kopf_had_finished_runs_again_if_its_edit_was_reverted_before_the_round_ended() {
    let finished = "{\"started\":\"2026-12-25T05:10:19\",\"purpose\":\"update\",\"success\":true}";
    let change = annotated(json!({"kopf.zalando.org/resize.spec.size": finished}));
    assert_eq!(
        adopt_with(
            "handled",
            change,
            json!({}),
            &rules("op.example.com", Kopf::default(), &["create_fn"])
        )
        .0,
        "resize"
    );
}

#[test]
fn an_event_handler_alone_makes_no_object_ours() {
    let mut rules = rules("op.example.com", Kopf::default(), &["create_fn"]);
    rules.handlers.iter_mut().for_each(|handler| handler.filter.labels = "never".parse().unwrap());
    rules.handlers.push(Handler::new("listen", HandlerKind::Event, None));
    assert_eq!(adopt("with-finalizer", &rules).2.len(), 0);
}

#[test]
fn sub_handlers_with_no_id_or_a_long_one_are_steps_and_do_not_finish_their_parent() {
    let long = "second.<locals>.copy_all_of_the_tables_to_the_new_primary";
    let subrefs = [
        "second/second.<locals>.a".into(),
        format!("second/{long}_one"),
        format!("second/{long}_two"),
    ];
    let progress = |success: bool, subrefs: &[String]| {
        let started = "2026-12-25T05:10:14";
        format!(
            r#"{{"started":"{started}","purpose":"create","success":{success},"subrefs":{}}}"#,
            json!(subrefs)
        )
    };
    let rules = rules("op.example.com", Kopf::default(), &["create_fn", "second"]);
    for (subrefs, ran) in [
        (&subrefs[..], format!("second after second.<locals>.a after {long}_two")),
        (&[], "second".into()),
    ] {
        // The names follow the rules of kopf's conventions.py, and were worked out apart from this
        // code.
        let annotations = json!({
            "kopf.zalando.org/second": progress(false, subrefs),
            "kopf.zalando.org/second.a": null,
            "kopf.zalando.org/second.b": null,
            "kopf.zalando.org/second.second._locals_.a": progress(true, &[]),
            "kopf.zalando.org/second.second._locals_.copy_all_of_the_tables_to_the_new-sPDFyw":
                progress(false, &[]),
            "kopf.zalando.org/second.second._locals_.copy_all_of_the_tables_to_the_new-mP.fog":
                progress(true, &[]),
        });
        let change = json!({"metadata": {"annotations": annotations}});
        assert_eq!(adopt_with("mid-retry-subhandlers", change, json!({}), &rules).0, ran);
    }
}
