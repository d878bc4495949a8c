use std::time::Duration;

use serde_json::{Value, json};

use super::*;
use crate::{
    children::field_set::extract, json::digest::DigestKey, name::OperatorName, time::Time,
};

fn workload(image: &str, data: &str) -> Value {
    let metadata = json!({"annotations": {"restart-on.secret.tls": data}});
    json!({"spec": {"template": {"metadata": metadata, "spec": {"image": image}}}})
}

/// Such as `a1`, for the image `a` and the data `1`.
fn digest(name: &str) -> TemplateDigest {
    TemplateDigest::of(&workload(&name[..1], &name[1..]))
}

fn seen(desired: &str, generation: i64) -> Observation<'static> {
    Observation {
        desired: digest(desired),
        parent: ParentVersion::Generation(generation),
        restarted_at: None,
        is_rolled_out: true,
    }
}

#[test]
fn a_restart_is_asked_for_or_waits_or_is_urgent_by_what_has_changed_together() {
    // After the template `a1` at generation 1: the calls, and then applied, waiting, urgent, asked.
    for (calls, expected) in [
        (&[("b1", 2)][..], ("b1", None, false, true)),
        (&[("b1", 1)], ("a1", Some("b1"), false, false)),
        (&[("a1", 2), ("b1", 2)], ("a1", Some("b1"), false, false)),
        (&[("b1", 1), ("b1", 2)], ("a1", Some("b1"), false, false)),
        (&[("b1", 1), ("c1", 2)], ("c1", None, false, true)),
        (&[("b1", 1), ("a1", 1)], ("a1", None, false, false)),
        (&[("a2", 1)], ("a1", Some("a2"), true, false)),
        (&[("b2", 1), ("b2", 1)], ("a1", Some("b2"), false, false)),
        (&[("b1", 1), ("b2", 1), ("b2", 2)], ("a1", Some("b2"), true, false)),
        (&[("a2", 1), ("b2", 1)], ("a1", Some("b2"), true, false)),
        (&[("b1", 1), ("b2", 1), ("b1", 1)], ("a1", Some("b1"), false, false)),
    ] {
        let mut state = TemplateState::first(&seen("a1", 1), true);
        for (desired, generation) in calls {
            state = state.after(&seen(desired, *generation));
        }
        let (applied, waiting, urgent, asked) = expected;
        let found = (state.applied, state.waiting, state.urgent, state.asked);
        assert_eq!(found, (digest(applied), waiting.map(digest), urgent, asked), "{calls:?}");
    }
}

#[test]
fn what_comes_to_all_parents_at_once_is_no_edit() {
    let key = DigestKey::default();
    let content = |uid, label, size| {
        let parent = json!({"metadata": {"labels": {"chart": label}}, "spec": {"size": size}});
        ParentVersion::of(&parent.into(), false, key.salted(uid))
    };
    let is_asked_for = |before, parent| {
        let state = TemplateState::first(&Observation { parent: before, ..seen("a1", 1) }, true);
        state.after(&Observation { parent, ..seen("b1", 1) }).asked
    };
    assert!(is_asked_for(content("u", "1", 1), content("u", "1", 2)));
    assert!(!is_asked_for(content("u", "1", 1), content("u", "2", 1)));
    assert!(!is_asked_for(content("u", "1", 1), content("restored", "1", 1)));
    assert!(!is_asked_for(content("u", "1", 1), ParentVersion::Generation(1)));
    assert!(!is_asked_for(ParentVersion::Generation(5), ParentVersion::Generation(1)));
}

#[test]
fn a_release_that_gets_its_turn_during_an_edit_is_not_asked_for() {
    let state = TemplateState::first(&seen("a1", 1), true).after(&seen("b1", 2));
    let mut state = state.after(&Observation { is_rolled_out: false, ..seen("c1", 2) });
    assert!(state.asked);
    state.apply(digest("c1"));
    assert!(!state.asked);
}

#[test]
fn the_first_annotation_from_restart_on_changes_only_the_data() {
    let without = json!({"spec": {"template": {"metadata": {}, "spec": {"image": "a"}}}});
    let without = TemplateDigest::of(&without);
    assert!(without.pod == digest("a1").pod && without.data != digest("a1").data);
}

#[test]
fn only_our_own_fields_of_a_template_are_applied_again() {
    let env = json!([{"name": "THEIRS", "value": "1"}, {"name": "OURS", "value": "2"}]);
    let container = json!({"name": "c", "image": "i", "args": ["x"], "env": env, "tty": true});
    let live = json!({"containers": [{"name": "injected"}, container], "finalizers": ["a", "b"]});
    let ours = json!({
        "f:containers": {r#"k:{"name":"c"}"#: {
            ".": {}, "f:args": {}, "f:image": {}, "f:stdin": {},
            "f:env": {r#"k:{"name":"OURS"}"#: {".": {}, "f:name": {}, "f:value": {}}},
        }},
        "f:finalizers": {r#"v:"b""#: {}},
    });
    let own = json!({"name": "c", "image": "i", "args": ["x"], "env": [env[1]]});
    assert_eq!(extract(&live, &ours), json!({"containers": [own], "finalizers": ["b"]}));
}

const READY: PodCounts = PodCounts {
    is_observed: true,
    wanted: 2,
    existing: 2,
    updated: 2,
    available: 2,
    partition: 0,
    is_held: false,
};

/// Asks for `a1` to become `desired`, for the workload `name`, with a limit of two.
fn request(turns: &mut Turns, name: &str, desired: &str, window: &WindowState) -> Answer {
    request_with(turns, name, desired, window, |_| {})
}

fn request_with(
    turns: &mut Turns,
    name: &str,
    desired: &str,
    window: &WindowState,
    change: impl FnOnce(&mut Request<'_>),
) -> Answer {
    let mut request = Request {
        workload: &WorkloadRef { name: name.into(), ..WorkloadRef::default() },
        parent: &ParentRef { resource: "r".into(), key: name.into(), uid: name.into() },
        applied: digest("a1"),
        desired: digest(desired),
        is_urgent: !desired.ends_with('1'),
        pods: READY,
        window,
        now: Time(0),
    };
    change(&mut request);
    turns.request(&request, 2, 0)
}

#[test]
fn a_corrected_certificate_does_not_take_a_waiting_release_along() {
    let closed = WindowState::ClosedUntil(Time(9));
    let mut turns = Turns::default();
    assert_eq!(request(&mut turns, "x", "b2", &closed).target, digest("a2"));
    turns.turns[0].halted = true;
    let answer = request_with(&mut turns, "x", "b3", &closed, |it| it.applied = digest("a2"));
    assert_eq!(answer.target, digest("a3"));
}

#[test]
fn a_turn_that_has_not_begun_is_given_back_when_the_window_closes() {
    let mut turns = Turns::default();
    assert!(request(&mut turns, "x", "b1", &WindowState::Absent).has_turn);
    let answer = request(&mut turns, "x", "b1", &WindowState::ClosedUntil(Time(9)));
    assert_eq!((answer.wait, turns.turns.len()), (Some(Wait::OutsideWindow(Time(9))), 0));
}

#[test]
fn no_order_of_requests_gets_more_running_turns_than_the_limit_or_one_past_an_obstacle() {
    for seed in 0..2000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut turns = Turns::default();
        for _ in 0..40 {
            let name = *random.choice(&["p", "q", "r", "s", "t"]).unwrap();
            let desired = *random.choice(&["b1", "b1", "a2", "b2"]).unwrap();
            let is_closed = random.u8(..4) == 0;
            let window =
                if is_closed { WindowState::ClosedUntil(Time(9)) } else { WindowState::Absent };
            let before = turns.clone();
            let answer = request(&mut turns, name, desired, &window);
            if answer.target.pod != digest("a1").pod {
                assert!(!is_closed && !before.paused && before.halted_by().is_none(), "{seed}");
            }
            assert!(answer.has_turn || answer.target == digest("a1"), "{seed}");
            assert!(turns.turns.iter().filter(|turn| !turn.halted).count() <= 2, "{seed}");
            match (random.u8(..8), turns.turns.first_mut()) {
                (0, _) => turns.paused ^= true,
                (1, Some(turn)) => turn.halted = true,
                (2 | 3, Some(_)) => _ = turns.turns.remove(0),
                _ => {}
            }
        }
    }
}

#[test]
fn a_turn_at_its_timeout_halts_only_if_the_restart_is_to_blame() {
    let mut turns = Turns::default();
    request(&mut turns, "x", "b1", &WindowState::Absent);
    let turn = Turn { progress: 1, ..turns.turns.remove(0) };
    let timeout = Time(0) + Duration::from_secs(600);
    let review = |turn: &Turn, applied, pods| {
        turn.review(&Sighting { applied: Some(digest(applied)), pods }, timeout, timeout)
    };
    let crashing = PodCounts { updated: 1, available: 1, ..READY };
    let halted = Turn { halted: true, ..turn.clone() };
    assert_eq!(review(&turn, "b1", crashing), Review::Changed(halted.clone().into()));
    assert_eq!(review(&halted, "b1", crashing), Review::Unchanged);
    assert_eq!(review(&halted, "b1", READY), Review::Finished);
    assert_eq!(review(&turn, "a1", crashing), Review::GivenBack);
    let refused = PodCounts { updated: 0, ..READY };
    assert_eq!(review(&turn, "b1", refused), Review::Changed(halted.clone().into()));
    assert_eq!(review(&halted, "b1", refused), Review::Unchanged);
    assert_eq!(review(&turn, "b1", PodCounts { is_held: true, ..refused }), Review::GivenBack);
    let unready_before = Turn { unready_before: true, ..turn.clone() };
    assert_eq!(review(&unready_before, "b1", crashing), Review::GivenBack);
    let progressed = Turn { progress: 2, progressed_at: timeout, ..turn.clone() };
    let next_is_ready = PodCounts { updated: 1, ..READY };
    assert_eq!(review(&turn, "b1", next_is_ready), Review::Changed(progressed.into()));
}

/// If this fails, an upgrade of the SDK would restart every paced workload, or forget the turns.
#[test]
fn what_is_stored_never_changes() {
    let stored: Value =
        serde_json::from_str(include_str!("../../../tests/records/pacing.json")).unwrap();
    let operator = OperatorName::new("op.example.com").unwrap();
    let state = TemplateState::first(&seen("a1", 1), true).after(&seen("a2", 1));
    assert_eq!(TemplateState::read(&stored["workload"], &operator), Some(state));
    let mut turns = Turns::default();
    request(&mut turns, "x", "b1", &WindowState::Absent);
    assert_eq!(Turns::read(&stored["lease"], &operator), Ok(turns));
}
