//! An object as each released format left it. No later release may find anything to do for it.

mod lenient;

use lenient::Process;
use operator_core::{
    name::OperatorName,
    object::Object,
    planner::{Handler, HandlerKind, Previous, Rules, Step},
};

/// Its digests were worked out apart from this code, from the definition in docs/record.md.
const FORMAT_1: &str = include_str!("records/format-1-object.json");

fn first_step(object: &str) -> Step {
    let handlers = vec![
        Handler::new("provision", HandlerKind::Create, None),
        Handler::new("audit", HandlerKind::Update, None),
        Handler {
            previous: Previous::Input,
            ..Handler::new("resize", HandlerKind::Update, "spec.size".parse().ok())
        },
        Handler::new("phase", HandlerKind::Field, "status.phase".parse().ok()),
        Handler::new(
            "deprovision",
            HandlerKind::Delete { optional: false, unmatched: false },
            None,
        ),
    ];
    let rules = &Rules::new(OperatorName::new("op.example.com").unwrap(), handlers);
    Process::new(rules).step(&Object::parse(object.as_bytes()))
}

#[test]
fn a_converged_object_of_format_1_gets_no_run_and_no_write_until_it_is_edited() {
    assert!(matches!(first_step(FORMAT_1), Step::Wait(None)));
    assert!(matches!(first_step(&FORMAT_1.replace("gold", "tin")), Step::Write(_)));
}

/// As c282dcd stored it, with fractions that it read one step off.
const FRACTIONS: &str = include_str!("records/format-1-fractions.json");

#[test]
fn fractions_in_format_1_trigger_nothing_and_are_no_part_of_a_later_diff() {
    let with_diff = |kind, field: &str| Handler {
        previous: Previous::Input,
        ..Handler::new("audit", kind, field.parse().ok())
    };
    let delete = HandlerKind::Delete { optional: false, unmatched: false };
    let handlers = [
        (HandlerKind::Create, ""),
        (HandlerKind::Update, ""),
        (HandlerKind::Update, "spec.ratio"),
        (delete, ""),
    ];
    let handlers = handlers.map(|(kind, field)| with_diff(kind, field)).into();
    let rules = &Rules {
        version: Some("v1".into()),
        ..Rules::new(OperatorName::new("test.example.com").unwrap(), handlers)
    };
    let mut process = Process::new(rules);
    let object = Object::parse(FRACTIONS.as_bytes());
    assert!(process.planner(&object).version_to_compare().is_none());
    assert!(matches!(process.step(&object), Step::Wait(None)));

    let mut edited = object.value().clone();
    edited["spec"]["size"] = 2.into();
    let Step::Write(intent) = process.step(&edited.clone().into()) else { panic!() };
    operator_core::json::patch::merge(&mut edited, &intent.patch);
    let Step::Run(run) = process.step(&edited.clone().into()) else { panic!() };
    assert_eq!(format!("{:?}", rules.changes(&run, &edited.into())), "[spec.size: 1 -> 2]");
}
