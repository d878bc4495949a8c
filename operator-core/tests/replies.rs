//! The classifier against replies captured from kube-apiserver 1.34.3.

use std::{fs, path::Path, time::Duration};

use operator_core::failure::{Cause, Denier, Failure, Policy, Reply, Request, classify};
use serde_json::Value;

fn expected(name: &str) -> Option<(Cause, Policy)> {
    let any = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    Some(match name {
        _ if any(&["200-"]) => return None,
        "401-bad-token" => (Cause::Expired, Policy::Login),
        "403-anonymous" => (Cause::Anonymous, Policy::Login),
        "403-quota" => (Cause::Quota, Policy::Retry),
        "403-podsecurity" => (Cause::Denied(Denier::PodSecurity), Policy::Hold),
        "409-already-exists" => (Cause::AlreadyExists, Policy::Reread),
        _ if any(&["403-rbac"]) => (Cause::Rbac, Policy::Retry),
        _ if name.ends_with("namespace-terminating") => (Cause::NamespaceTerminating, Policy::Hold),
        _ if any(&["webhook-denied"]) => {
            (Cause::Denied(Denier::Webhook("v.example.com".into())), Policy::Hold)
        }
        _ if any(&["vap-denied"]) => (Cause::Denied(Denier::Policy("p".into())), Policy::Hold),
        _ if any(&["webhook-"]) => (Cause::Unavailable, Policy::Retry),
        _ if any(&["404-unknown", "404-no-status"]) => (Cause::NotServed, Policy::Rediscover),
        // A failed test and a missing path look alike; both mean that the object is not as it was
        // read.
        _ if any(&["wrong-uid-jsonpatch", "422-jsonpatch-test", "422-jsonpatch-missing"]) => {
            (Cause::Conflict, Policy::Reread)
        }
        _ if any(&["404-", "wrong-uid", "ssa-", "409-delete-uid"]) => (Cause::Gone, Policy::Forget),
        _ if any(&["409-"]) => (Cause::Conflict, Policy::Reread),
        _ if any(&["410-", "504-rv"]) => (Cause::OutOfHistory, Policy::Relist),
        _ if name.ends_with("too-large") => (Cause::TooLarge, Policy::GiveUp),
        _ if any(&["422-", "415-", "strict-"]) => (Cause::Invalid, Policy::GiveUp),
        _ => panic!("no expectation for {name}"),
    })
}

fn classified(name: &str) -> Option<Failure> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/replies/{name}.json"));
    let capture: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let body = capture["body"].as_str().map_or_else(|| capture["body"].to_string(), str::to_owned);
    let mut request = Request::new();
    if name.contains("jsonpatch") {
        request = request.json_patch();
    }
    if name.contains("no-status-subresource") {
        request = request.subresource(false);
    }
    if name.contains("wrong-uid") {
        request = request.uid("00000000-0000-0000-0000-000000000000");
    }
    let reply = Reply::new(capture["http"].as_u64().unwrap() as u16, body.as_bytes());
    classify(&request, &reply.retry_after(capture["headers"]["Retry-After"].as_str()))
}

#[test]
fn every_captured_reply_gets_its_cause_and_policy() {
    let files = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/replies")).unwrap();
    let names: Vec<_> = files
        .map(|file| file.unwrap().path().file_stem().unwrap().to_str().unwrap().to_owned())
        .collect();
    assert_eq!(names.len(), 90);
    for name in names {
        let found = classified(&name).map(|failure| (failure.cause().clone(), failure.policy()));
        assert_eq!(found, expected(&name), "{name}");
    }
}

#[test]
fn an_echoed_secret_is_left_out_of_the_message() {
    let failure = classified("422-secret-echo").unwrap();
    let text = format!("{failure} {failure:?}");
    assert!(
        text.contains("illegal base64") && !text.contains("Yg==") && !text.contains("not base64!"),
        "{text}"
    );
}

#[test]
fn replies_from_a_proxy_are_classified_without_their_page() {
    let page = classify(&Request::new(), &Reply::new(502, b"<html>Authorization: Bearer x</html>"))
        .unwrap();
    assert_eq!(page.to_string(), "unavailable: HTTP 502: not a Kubernetes reply");
    let busy =
        classify(&Request::new(), &Reply::new(429, b"Too many requests").retry_after(Some("3")))
            .unwrap();
    assert_eq!(
        (busy.cause(), busy.retry_after()),
        (&Cause::Throttled, Some(Duration::from_secs(3)))
    );
}
