//! The tables of `choice.rs`, `desired.rs` and `volumes.rs`, case by case.

use serde_json::json;

use super::{desired::Before, *};

const NOW: Time = Time(1_800_000_000_000);

fn ago(seconds: u64) -> String {
    Time(NOW.0 - seconds * 1000).to_string()
}

/// A pod from two letters. The first is `o` for outdated or `c` for current. The second is:
///
/// | `R` ready | `u` unready for a minute | `U` for an hour | `S` starting, with no container yet |
/// |---|---|---|---|
/// | `X` crashing | `x` one of two containers crashing | `T` terminating | `-` no pod |
fn pod(ordinal: usize, code: &str) -> Option<Object> {
    let (revision, state) = code.split_at(1);
    let running = json!({"name": "a", "state": {"running": {}}});
    let crashing = json!({"name": "b", "state": {"waiting": {"reason": "CrashLoopBackOff"}}});
    let containers = match state {
        "-" => return None,
        "S" => json!([]),
        "X" => json!([crashing]),
        "x" => json!([running, crashing]),
        _ => json!([running]),
    };
    let ready = json!({
        "type": "Ready",
        "status": if "RT".contains(state) { "True" } else { "False" },
        "lastTransitionTime": ago(if state == "U" { 3600 } else { 60 }),
    });
    let metadata = json!({
        "name": format!("db-{ordinal}"),
        "uid": format!("uid-{ordinal}"),
        "labels": {REVISION_LABEL: revision},
        "deletionTimestamp": (state == "T").then(|| ago(0)),
    });
    let status =
        json!({"startTime": ago(3600), "conditions": [ready], "containerStatuses": containers});
    let claim = json!({"claimName": format!("data-db-{ordinal}")});
    let spec =
        json!({"volumes": [{"name": "data", "persistentVolumeClaim": claim}, {"name": "tmp"}]});
    Some(json!({"metadata": metadata, "spec": spec, "status": status}).into())
}

fn observed(pods: &str, spec: Value) -> Observed {
    let codes: Vec<_> = pods.split(' ').collect();
    let mut set = json!({
        "metadata": {"name": "db", "uid": "set", "generation": 2},
        "spec": {"replicas": codes.len(), "podManagementPolicy": "Parallel"},
        "status": {"observedGeneration": 2, "updateRevision": "c"},
    });
    crate::json::patch::merge(&mut set["spec"], &spec);
    let pods = codes.iter().enumerate().filter_map(|(ordinal, code)| pod(ordinal, code)).collect();
    Observed { set: set.into(), pods, claims: Vec::new() }
}

/// `db-1` goes last.
fn next(observed: &Observed, wanted: u64) -> String {
    let choice = Roster::new(observed, Some(wanted), NOW).next_to_stop(&|name| name == "db-1");
    choice.map(|choice| choice.describe().replace(" is next to", "")).unwrap_or_default()
}

#[test]
fn the_next_member_is_as_the_table_says() {
    for (pods, wanted, expected) in [
        ("cR cR cR", 3, ""),
        ("oR oR oR", 3, "db-2 restart"),
        ("oR oR cR", 3, "db-0 restart"),
        ("cR oR cR", 3, "db-1 restart"),
        ("oR", 1, "db-0 restart"),
        // A ready member waits for each other member.
        ("oR oR cu", 3, ""),
        ("oR oR cU", 3, ""),
        ("oR oR cT", 3, ""),
        ("oR oR c-", 3, ""),
        ("oR oR cX", 3, ""),
        // An unready member gets its time, unless it cannot start.
        ("ou oR oR", 3, ""),
        ("oU oR oR", 3, "db-0 restart"),
        ("oR ox oR", 3, "db-1 restart"),
        ("oR oX oR", 3, "db-1 restart"),
        ("oT oR oR", 3, ""),
        // One at a time.
        ("oU oR oU", 3, "db-2 restart"),
        ("oU oR oT", 3, ""),
        ("oU oR o-", 3, ""),
        ("oU cR cu", 3, ""),
        ("oX oX cS", 3, ""),
        ("oX oX cu", 3, "db-0 restart"),
        // A bad template stops at its first member, and a good one is not held up by a lost member.
        ("oU oU cU", 3, ""),
        ("oX oX cX", 3, ""),
        ("ox ox cx", 3, ""),
        ("oX cR cX", 3, "db-0 restart"),
        ("oU cR cU", 3, "db-0 restart"),
        // Leaving members go first, from the top.
        ("oR oR oR", 1, "db-2 leave"),
        ("cR cR", 0, "db-1 leave"),
        ("cu cR cR", 2, ""),
        ("cu cR cu", 2, "db-2 leave"),
        ("cR cR c-", 2, "db-2 leave"),
        ("oX cR cR", 2, "db-0 restart"),
    ] {
        assert_eq!(next(&observed(pods, json!({})), wanted), expected, "{pods} to {wanted}");
    }
}

#[test]
fn the_spec_of_the_set_counts_too() {
    let ordered = json!({"podManagementPolicy": "OrderedReady"});
    let deleting = json!({"persistentVolumeClaimRetentionPolicy": {"whenScaled": "Delete"}});
    for (pods, spec, wanted, expected) in [
        // The claims of a leaving member go with it.
        ("cR cu", deleting.clone(), 1, ""),
        ("cR cT", deleting.clone(), 1, ""),
        ("cR cU", deleting.clone(), 1, "db-1 leave"),
        ("cR cX", deleting.clone(), 1, "db-1 leave"),
        ("cR c-", deleting, 1, "db-1 leave"),
        // The pod of the member that has left is still there.
        ("cR cR cR", json!({"replicas": 2}), 1, ""),
        ("cR cR cT", json!({"replicas": 2}), 1, ""),
        ("cR cu cT", json!({"replicas": 2}), 1, ""),
        ("cR cu cu", json!({"replicas": 2}), 1, "db-1 leave"),
        ("oR cR", json!({"minReadySeconds": 61}), 2, ""),
        ("oR cR", json!({"minReadySeconds": 60}), 2, "db-0 restart"),
        ("oX o- o-", ordered.clone(), 3, "db-0 restart"),
        ("o- oR oX", ordered, 3, ""),
        ("c- cR cR", json!({"replicas": 2, "ordinals": {"start": 1}}), 1, "db-2 leave"),
        ("oR", json!({"replicas": u64::MAX}), u64::MAX, ""),
    ] {
        assert_eq!(next(&observed(pods, spec.clone()), wanted), expected, "{pods} {spec}");
    }
}

#[test]
fn a_primary_that_has_just_become_ready_does_not_jump_the_line() {
    let mut observed = observed("oR oR oR", json!({"minReadySeconds": 30}));
    let mut primary = observed.pods[1].value().clone();
    primary["status"]["conditions"][0]["lastTransitionTime"] = ago(1).into();
    observed.pods[1] = primary.into();
    assert_eq!(next(&observed, 3), "");
}

#[test]
fn nothing_stops_before_the_controller_has_seen_the_template() {
    let mut observed = observed("oX oR", json!({}));
    let mut set = observed.set.value().clone();
    set["metadata"]["generation"] = 3.into();
    observed.set = set.into();
    assert_eq!(next(&observed, 1), "");
    assert_eq!(Roster::new(&observed, None, NOW).next_dead_pod(), None);
}

#[test]
fn only_an_outdated_pod_with_no_process_is_replaced_without_the_handler() {
    for (pods, expected) in
        [("oR oX oX", Some("db-1")), ("oR ox", None), ("oR oU", None), ("cR cX", None)]
    {
        let dead = Roster::new(&observed(pods, json!({})), None, NOW).next_dead_pod();
        assert_eq!(dead.as_ref().map(|choice| &*choice.name), expected, "{pods}");
    }
}

#[test]
fn a_choice_does_not_outlast_a_change_of_the_member_or_of_another() {
    let roster = |pods| Roster::new(&observed(pods, json!({})), None, NOW);
    let choice = roster("oR oU").next_to_stop(&|_| false).unwrap();
    assert!(roster("oR oU").still_allows(&choice));
    // The handler has been told that the member is down, and so has handed nothing over.
    assert!(!roster("oR oR").still_allows(&choice));
    assert!(!roster("oT oU").still_allows(&choice));
    assert!(!roster("oR oU").still_allows(&Choice { uid: Some("earlier".into()), ..choice }));
}

#[test]
fn the_message_names_the_members_the_causes_and_who_is_next() {
    let says = |pods| {
        let roster = Roster::new(&observed(pods, json!({})), None, NOW);
        roster.why_not_ready(roster.next_in_line(&|_| false).as_ref())
    };
    assert_eq!(says("cR cR"), None);
    assert_eq!(
        says("oR c- cX").unwrap(),
        "db-2 is not ready: its container b is in CrashLoopBackOff; db-1 has no pod; db-0 is next \
         to restart"
    );
}

fn set_with(spec: Value) -> Value {
    let mut set = json!({
        "metadata": {"name": "db"},
        "spec": {
            "replicas": 3,
            "serviceName": "db",
            "podManagementPolicy": "OrderedReady",
            "selector": {"matchLabels": {"app": "db"}},
            "volumeClaimTemplates": [claim_json("data", "1Gi")],
        },
    });
    crate::json::patch::merge(&mut set["spec"], &spec);
    set
}

fn claim_json(name: &str, size: &str) -> Value {
    json!({"metadata": {"name": name}, "spec": {"resources": {"requests": {"storage": size}}}})
}

#[test]
fn the_applied_set_never_has_fewer_replicas_than_there_are_members() {
    let live = set_with(json!({}));
    let carried = desired::carried(&live);
    let mut anothers = pod(9, "cR").unwrap().value().clone();
    anothers["metadata"]["ownerReferences"] = json!([{"kind": "Job", "controller": true}]);
    let orphans = [pod(0, "cR").unwrap(), pod(4, "cT").unwrap(), anothers.into()];
    for (before, wanted, replicas, policy) in [
        (Before::Live(&live), json!(1), json!(3), "OrderedReady"),
        (Before::Live(&live), json!(5), json!(5), "OrderedReady"),
        (Before::Live(&live), json!(null), json!(null), "OrderedReady"),
        (Before::Missing { carried: &carried, pods: &[] }, json!(1), json!(3), "OrderedReady"),
        (Before::Missing { carried: &Value::Null, pods: &orphans }, json!(1), json!(5), "Parallel"),
        (
            Before::Missing { carried: &Value::Null, pods: &orphans },
            json!(null),
            json!(5),
            "Parallel",
        ),
        (Before::Missing { carried: &Value::Null, pods: &[] }, json!(0), json!(0), "Parallel"),
    ] {
        let desired = set_with(json!({"replicas": wanted, "podManagementPolicy": null}));
        let spec = desired::to_apply(&desired, &before).unwrap()["spec"].take();
        assert_eq!((&spec["replicas"], &spec["podManagementPolicy"]), (&replicas, &json!(policy)));
        assert_eq!(spec["updateStrategy"], json!({"type": "OnDelete"}));
    }
}

#[test]
fn a_change_of_the_members_identity_is_refused_also_in_mid_replacement() {
    let live = set_with(json!({}));
    let carried = desired::carried(&live);
    let two_claims = [claim_json("data", "1Gi"), claim_json("log", "1Gi")];
    for (change, field) in [
        (json!({"selector": {"matchLabels": {"tier": "a"}}}), "spec.selector"),
        (
            json!({"volumeClaimTemplates": [claim_json("renamed", "1Gi")]}),
            "spec.volumeClaimTemplates",
        ),
        (json!({"volumeClaimTemplates": two_claims}), "spec.volumeClaimTemplates"),
        (json!({"volumeClaimTemplates": null}), "spec.volumeClaimTemplates"),
        (json!({"serviceName": "other"}), "spec.serviceName"),
        (json!({"ordinals": {"start": 1}}), "spec.ordinals.start"),
        (json!({"replicas": -1}), "spec.replicas"),
    ] {
        for before in [Before::Live(&live), Before::Missing { carried: &carried, pods: &[] }] {
            let error = desired::to_apply(&set_with(change.clone()), &before).unwrap_err();
            assert!(error.contains(field), "{error}");
        }
        if field == "spec.volumeClaimTemplates" {
            let orphaned =
                Before::Missing { carried: &Value::Null, pods: &[pod(0, "cR").unwrap()] };
            assert!(desired::to_apply(&set_with(change), &orphaned).unwrap_err().contains(field));
        }
    }
}

fn bound_claim(request: &str, capacity: &str, conditions: Value) -> Object {
    let mut claim = claim_json("data-db-0", request);
    claim["status"] = json!({"capacity": {"storage": capacity}, "conditions": conditions});
    claim.into()
}

#[test]
fn sizes_are_compared_as_quantities() {
    // The sizes: desired, of the live template, asked for by the claim, and its capacity.
    for (sizes, grows, replaces, is_refused, waits) in [
        (["1024Mi", "1Gi", "1Gi", "1Gi"], false, false, false, false),
        (["1e9", "1G", "1G", "1Gi"], false, false, false, false),
        (["2Gi", "1Gi", "1Gi", "1Gi"], true, true, false, true),
        (["2Gi", "2Gi", "2Gi", "1Gi"], false, false, false, true),
        // A claim that was kept from before a scale-down.
        (["2Gi", "2Gi", "1Gi", "1Gi"], true, false, false, true),
        // Somebody has grown the claim by hand.
        (["1Gi", "1Gi", "5Gi", "5Gi"], false, false, false, false),
        (["1Gi", "2Gi", "2Gi", "2Gi"], false, false, true, false),
        // The driver has never managed the larger size.
        (["1Gi", "9Ti", "9Ti", "1Gi"], false, true, false, false),
        (["2Gi", "9Ti", "9Ti", "1Gi"], true, true, false, true),
    ] {
        let [desired, live, request, capacity] = sizes;
        let with_size = |size| json!({"volumeClaimTemplates": [claim_json("data", size)]});
        let mut observed = observed("cR", with_size(live));
        observed.claims.push(bound_claim(request, capacity, Value::Null));
        let plan = volumes::plan(&set_with(with_size(desired)), &observed);
        assert_eq!(
            [
                !plan.growths.is_empty(),
                !plan.templates.is_empty(),
                plan.refusal.is_some(),
                plan.wait.is_some()
            ],
            [grows, replaces, is_refused, waits],
            "{sizes:?}"
        );
    }
}

#[test]
fn a_size_is_not_taken_back_once_the_volume_has_it_or_while_no_pod_shows_the_claims() {
    let with_size = |size| json!({"volumeClaimTemplates": [claim_json("data", size)]});
    let pending =
        json!({"type": "FileSystemResizePending", "status": "True", "lastTransitionTime": ago(1)});
    let mut grown = observed("cR", with_size("3Gi"));
    grown.claims.push(bound_claim("3Gi", "1Gi", json!([pending])));
    for observed in [grown, observed("c-", with_size("3Gi"))] {
        for size in ["1Gi", "2Gi"] {
            let plan = volumes::plan(&set_with(with_size(size)), &observed);
            assert!(plan.refusal.is_some() && plan.growths.is_empty(), "{plan:?}");
        }
    }
}

#[test]
fn a_file_system_that_does_not_grow_online_gets_one_restart() {
    // The pod has started an hour ago.
    for (pending_for, expected) in [(60, ""), (120, "db-0 restart"), (3601, "")] {
        let mut observed =
            observed("cR", json!({"volumeClaimTemplates": [claim_json("data", "2Gi")]}));
        let pending = json!({"type": "FileSystemResizePending", "status": "True", "lastTransitionTime": ago(pending_for)});
        observed.claims.push(bound_claim("2Gi", "1Gi", json!([pending])));
        assert_eq!(next(&observed, 1), expected, "{pending_for}");
    }
}
