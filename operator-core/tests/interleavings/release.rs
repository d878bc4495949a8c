//! The operator under test. Which handlers it has, and their options, vary with the seed.

use std::time::Duration;

use fastrand::Rng;
use operator_core::{
    json::digest::DigestKey,
    name::OperatorName,
    object::Object,
    planner::{Handler, HandlerKind, Previous, Rules, Schedule, Timer},
    status::{OwnedResult, Patch, StatusPatch},
};
use serde_json::json;

pub const TICK: Duration = Duration::from_secs(40);

pub fn operator() -> OperatorName {
    OperatorName::new("op.example.com").unwrap()
}

pub fn first(rng: &mut Rng) -> Rules {
    let field = |path: &str| Some(path.parse().unwrap());
    let timer = Timer::new(Schedule::Interval(TICK));
    let delete = HandlerKind::Delete { optional: false, unmatched: rng.bool() };
    let mut handlers = vec![
        Handler { has_children: true, ..Handler::new("first", HandlerKind::Create, None) },
        Handler::new("second", HandlerKind::Create, None),
        Handler { previous: Previous::Input, ..Handler::new("any", HandlerKind::Update, None) },
        Handler {
            has_finally: true,
            ..Handler::new("stepped", HandlerKind::Update, field("spec.a"))
        },
        Handler::new("phase", HandlerKind::Field, field("status.phase")),
        Handler::new("cleanup", delete, None),
        Handler::new("resumed", HandlerKind::Resume, None),
        Handler::new("level", HandlerKind::Reconcile, None),
        Handler::new("idle", HandlerKind::Reconcile, None),
        Handler::new("tick", HandlerKind::Timer(timer), None),
        Handler::new("daemon", HandlerKind::Daemon { initial_delay: Duration::ZERO }, None),
    ];
    handlers.retain(|handler| &*handler.name == "first" || rng.u8(..3) > 0);
    for handler in &mut handlers {
        handler.filter.labels = "!skip".parse().unwrap();
        if ["first", "any", "level", "idle", "tick"].contains(&&*handler.name) && rng.bool() {
            handler.condition = Some("Ready".into());
        }
        if handler.kind.follows_field() && rng.u8(..6) == 0 {
            handler.limits.debounce = Some(Duration::from_secs(2));
        }
    }
    Rules { kstatus: rng.u8(..3) == 0, is_custom: true, ..Rules::new(operator(), handlers) }
}

/// The next release renames an update handler, or has another digest key, or both.
pub fn next(rules: &mut Rules, rng: &mut Rng) {
    if rng.bool() {
        for handler in rules.handlers.iter_mut().filter(|handler| is_any(&handler.name)) {
            handler.name = format!("{}x", handler.name).into();
            handler.key = format!("{}/update", handler.name).into();
        }
    }
    if rng.bool() {
        rules.key = DigestKey::new(&[rng.u8(..2); 16]);
    }
}

/// Whether this is the update handler for the whole object, under any of its names.
pub fn is_any(name: &str) -> bool {
    name.starts_with("any")
}

/// What each handler returns. None of it changes at rest.
pub fn patches(name: &str, seen: &Object) -> Vec<Patch> {
    let a = &seen.value()["spec"]["a"];
    let owned =
        |result| Patch::Status(StatusPatch::Own(OwnedResult::new(result, Vec::new(), None)));
    let patch = match name {
        "first" => {
            Patch::Object(json!({"status": {"created": true, "phase": 1, "id": seen.uid()}}))
        }
        // It shares a struct with `first`, and leaves the id to that handler.
        "level" => owned(json!({"level": a, "id": null})),
        "tick" => owned(json!({"healthy": true})),
        _ if is_any(name) => Patch::Object(
            json!({"status": {"a": a}, "metadata": {"labels": {"handled": a.to_string()}}}),
        ),
        _ => return Vec::new(),
    };
    vec![patch]
}
