//! An object as each released format left it. No later release may find anything to do for it.

mod lenient;

use lenient::Lenient;
use operator_core::{
    name::OperatorName,
    object::Object,
    plan::{Handler, Kind, Memory, Planner, Previous, Rules, Step},
    time::Time,
};

/// Its digests were worked out apart from this code, from the definition in docs/record.md.
const FORMAT_1: &str = include_str!("records/format-1-object.json");

fn first_step(object: &str) -> Step {
    let handlers = vec![
        Handler::new("provision", Kind::Create, None),
        Handler::new("audit", Kind::Update, None),
        Handler {
            previous: Previous::Input,
            ..Handler::new("resize", Kind::Update, "spec.size".parse().ok())
        },
        Handler::new("phase", Kind::Field, "status.phase".parse().ok()),
        Handler::new("deprovision", Kind::Delete { optional: false, unmatched: false }, None),
    ];
    let rules = &Rules::new(OperatorName::new("op.example.com").unwrap(), handlers);
    let (memory, notices) = (&mut Memory::new(true), &mut Vec::new());
    Planner { rules, memory, now: Time(1), status_subresource: true, notices }
        .plan(&Object::parse(object.as_bytes()), &mut Lenient)
}

#[test]
fn a_converged_object_of_format_1_gets_no_run_and_no_write_until_it_is_edited() {
    assert!(matches!(first_step(FORMAT_1), Step::Wait(None)));
    assert!(matches!(first_step(&FORMAT_1.replace("gold", "tin")), Step::Write(_)));
}
