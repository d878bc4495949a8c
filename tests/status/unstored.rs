//! A result that the server has yet to store, because it refuses, prunes or rejects the status.

use operator_tests::*;

/// The longest wait between two tries to store a result, with room for jitter.
const LONGEST_RETRY: Duration = Duration::from_secs(400);

/// Moves the clock until the object's status has the id. A changed CRD takes effect a moment after
/// it is stored, so one retry may not be enough.
async fn until_id_is_stored(harness: &Harness, objects: &Objects) -> Value {
    let stored = until("the id to be stored", async || {
        harness.advance(LONGEST_RETRY).await.unwrap();
        let object = objects.get("w").await.unwrap().unwrap();
        (object["status"]["id"] == "i-1").then_some(object)
    });
    stored.await.unwrap()
}

fn assert_never_ready_without_the_id(states: &[Value]) {
    for state in states {
        let is_ready = condition(state, "Ready")["status"] == "True";
        assert!(!is_ready || state["status"]["id"] == "i-1", "too early: {}", state["status"]);
    }
}

/// Answers each write of a status with `code`, and lets every other request pass.
pub(crate) fn refuse_status(code: u16) -> Fault {
    let (reason, message) = match code {
        403 => ("Forbidden", r#"User "operator" cannot patch resource "widgets/status""#),
        _ => ("ServiceUnavailable", "the server is currently unable to handle the request"),
    };
    let status = json!({
        "apiVersion": "v1",
        "kind": "Status",
        "status": "Failure",
        "code": code,
        "reason": reason,
        "message": message,
    });
    Fault::reply(code, status)
        .on(|request| request.method != "GET" && request.uri.contains("/status"))
}

fn id_of(widget: &Widget) -> &str {
    let id = widget.status.as_ref().and_then(|status| status["id"].as_str());
    id.unwrap_or("nothing")
}

mod refused {
    use super::*;

    #[on::create(condition = "Ready", sensitive = "spec.password")]
    async fn provision(widget: &Widget, journal: Journal) -> Value {
        journal.note("create");
        match &widget.spec.password {
            Some(password) => json!({"id": "i-1", "login": password, "log": "x".repeat(4096)}),
            None => json!({"id": "i-1"}),
        }
    }

    #[on::update(field = "spec.size")]
    async fn resize(widget: &Widget, journal: Journal) {
        journal.note(format!("update {}", id_of(widget)));
    }

    #[on::delete]
    async fn deprovision(widget: &Widget, journal: Journal) {
        journal.note(format!("delete {}", id_of(widget)));
    }

    async fn the_delete_handler_sees_the_id(code: u16) {
        let harness = harness!();
        let refusal = harness.inject_checked(refuse_status(code));
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.journal().until("create").await;
        refusal.until_fired().await;
        harness.widgets().delete("w").await.unwrap();
        harness.journal().until("delete").await;
        assert_eq!(harness.journal().lines(), ["create", "delete i-1"]);
        harness.widgets().until_gone("w").await.unwrap();
    }

    #[tokio::test]
    async fn the_delete_handler_sees_an_id_whose_write_got_503() {
        the_delete_handler_sees_the_id(503).await;
    }

    #[tokio::test]
    async fn the_delete_handler_sees_an_id_whose_write_got_403() {
        the_delete_handler_sees_the_id(403).await;
    }

    #[tokio::test]
    async fn the_delete_handler_sees_the_id_after_a_crash() {
        let harness = harness!();
        let refusal = harness.inject_checked(refuse_status(503));
        let running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        refusal.until_fired().await;
        let stored = record(&harness.until_recorded("w", "provision/create").await);
        assert_eq!(stored["handlers"]["provision/create"]["done"], true);
        assert_eq!(stored["results"]["provision/create"]["id"], "i-1");
        drop(running);

        harness.widgets().delete("w").await.unwrap();
        let _running = harness.start_operator().await;
        harness.widgets().until_gone("w").await.unwrap();
        assert_eq!(harness.journal().lines(), ["create", "delete i-1"]);
    }

    #[tokio::test]
    async fn an_update_handler_goes_on_and_sees_the_id_which_is_stored_later() {
        let harness = harness!();
        let history = History::of(&harness, WIDGETS).await;
        let refusal = harness.inject_checked(refuse_status(403));
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.journal().until("create").await;
        refusal.until_fired().await;
        harness.set_spec("w", json!({"size": 1})).await;
        harness.journal().until("update").await;

        drop(refusal);
        until_id_is_stored(&harness, &harness.widgets()).await;
        let is_over = |widget: &Value| {
            condition(widget, "Ready")["status"] == "True" && record(widget)["results"].is_null()
        };
        let widget = harness.widgets().until("w", is_over).await.unwrap();
        assert_never_ready_without_the_id(&history.up_to(&widget).await);
        assert_eq!(harness.journal().lines(), ["create", "update i-1"]);
    }

    #[tokio::test]
    async fn a_secret_or_a_large_member_waits_in_memory_and_not_in_the_record() {
        let harness = harness!();
        let refusal = harness.inject_checked(refuse_status(503));
        let _running = harness.start_operator().await;
        harness.create("w", json!({"spec": {"password": "correct horse"}})).await;
        refusal.until_fired().await;
        let has_results = |widget: &Value| record(widget)["results"].is_object();
        let stored = record(&harness.widgets().until("w", has_results).await.unwrap());
        assert_eq!(stored["results"]["provision/create"], json!({"id": "i-1"}));
        // A crash would lose the rest, so the handler would have to run again.
        assert_eq!(stored["handlers"]["provision/create"], json!({"open": {}}));

        drop(refusal);
        let widget = until_id_is_stored(&harness, &harness.widgets()).await;
        assert_eq!(widget["status"]["login"], "correct horse");
        assert_eq!(widget["status"]["log"], "x".repeat(4096));
    }
}

mod refused_from_a_reconciler {
    use super::*;

    #[on::reconcile]
    async fn serve(_widget: &Widget) -> Value {
        json!({"id": "i-1"})
    }

    #[on::delete]
    async fn deprovision(widget: &Widget, journal: Journal) {
        journal.note(format!("delete {}", id_of(widget)));
    }

    #[tokio::test]
    async fn the_delete_handler_sees_the_id() {
        let harness = harness!();
        let refusal = harness.inject_checked(refuse_status(503));
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        refusal.until_fired().await;
        harness.widgets().delete("w").await.unwrap();
        harness.journal().until("delete").await;
        assert_eq!(harness.journal().lines(), ["delete i-1"]);
    }
}

/// A CRD that is older than the binary. Each test changes its CRD, and so has a kind of its own.
mod stale_crd {
    use super::*;

    /// Declares the handlers for the resource that the module's `PLURAL` names.
    macro_rules! handlers {
        () => {
            #[on::create("test.example.com", "v1", PLURAL, condition = "Ready")]
            async fn provision(_object: &DynamicObject, journal: Journal) -> Value {
                journal.note("create");
                json!({"id": "i-1"})
            }

            #[on::delete("test.example.com", "v1", PLURAL)]
            async fn deprovision(object: &DynamicObject, journal: Journal) {
                let id = object.data["status"]["id"].as_str().unwrap_or("nothing");
                journal.note(format!("delete {id}"));
            }
        };
    }

    /// A CRD whose status has conditions, and an `id` with this schema unless that is null.
    fn crd_with_id(kind: &str, id: Value, subresources: &Value) -> Value {
        let free = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        let status = json!({
            "x-kubernetes-preserve-unknown-fields": null,
            "properties": {"id": id, "conditions": {"type": "array", "items": free}},
        });
        let version = json!({
            "subresources": subresources,
            "schema": {"openAPIV3Schema": {"properties": {"status": status}}},
        });
        crd(kind, json!({}), version)
    }

    /// Creates the object `w`, whose id the CRD does not take, and stops the operator again.
    async fn create_under(harness: &Harness, stale: Value) -> Objects {
        harness.install(stale.clone()).await;
        let names = &stale["spec"]["names"];
        let path = WIDGETS.replace("widgets", names["plural"].as_str().unwrap());
        let objects = harness.at(&path);
        let history = History::of(harness, &path).await;
        let running = harness.start_operator().await;
        let object = json!({
            "apiVersion": "test.example.com/v1",
            "kind": names["kind"],
            "metadata": {"name": "w"},
        });
        objects.create(object).await.unwrap();
        harness.journal().until("create").await;
        harness.advance(Duration::from_secs(2)).await.unwrap();

        let object = objects.get("w").await.unwrap().unwrap();
        assert_never_ready_without_the_id(&history.up_to(&object).await);
        assert_eq!(condition(&object, "Ready")["status"], "False");
        assert_eq!(condition(&object, "Ready")["reason"], "ResultNotStored");
        assert_eq!(record(&object)["handlers"]["provision/create"]["done"], true);
        running.stop().await.unwrap();
        objects
    }

    async fn the_id_is_written_once_the_crd_takes_it(
        harness: &Harness,
        kind: &str,
        stale_id: Value,
        subresources: Value,
    ) {
        let objects = create_under(harness, crd_with_id(kind, stale_id, &subresources)).await;
        let _running = harness.start_operator().await;
        harness.advance(LONGEST_RETRY).await.unwrap();
        let object = objects.get("w").await.unwrap().unwrap();
        assert_eq!(condition(&object, "Ready")["reason"], "ResultNotStored");

        harness.install(crd_with_id(kind, json!({"type": "string"}), &subresources)).await;
        until_id_is_stored(harness, &objects).await;
        let is_over = |object: &Value| {
            condition(object, "Ready")["status"] == "True" && record(object)["results"].is_null()
        };
        objects.until("w", is_over).await.unwrap();
        assert_eq!(harness.journal().lines(), ["create"]);
    }

    mod pruned {
        use super::*;

        const PLURAL: &str = "pruneddisks";
        handlers!();

        #[tokio::test]
        async fn the_id_outlasts_a_restart_and_is_written_once_the_crd_has_it() {
            let harness = harness!();
            let subresources = json!({"status": {}});
            the_id_is_written_once_the_crd_takes_it(
                &harness,
                "PrunedDisk",
                json!(null),
                subresources,
            )
            .await;
        }
    }

    mod pruned_without_a_subresource {
        use super::*;

        const PLURAL: &str = "flatdisks";
        handlers!();

        #[tokio::test]
        async fn the_id_outlasts_a_restart_and_is_written_once_the_crd_has_it() {
            let harness = harness!();
            the_id_is_written_once_the_crd_takes_it(&harness, "FlatDisk", json!(null), json!(null))
                .await;
        }
    }

    mod rejected {
        use super::*;

        const PLURAL: &str = "strictdisks";
        handlers!();

        #[tokio::test]
        async fn the_id_outlasts_a_restart_and_is_written_once_the_crd_allows_it() {
            let harness = harness!();
            let number = json!({"type": "integer"});
            let subresources = json!({"status": {}});
            the_id_is_written_once_the_crd_takes_it(&harness, "StrictDisk", number, subresources)
                .await;
        }
    }

    mod never_mended {
        use super::*;

        const PLURAL: &str = "staledisks";
        handlers!();

        #[tokio::test]
        async fn the_delete_handler_sees_the_pruned_id_after_a_restart() {
            let harness = harness!();
            let stale = crd_with_id("StaleDisk", json!(null), &json!({"status": {}}));
            let objects = create_under(&harness, stale).await;
            objects.delete("w").await.unwrap();
            let _running = harness.start_operator().await;
            objects.until_gone("w").await.unwrap();
            assert_eq!(harness.journal().lines(), ["create", "delete i-1"]);
        }
    }
}

/// A JSON patch, which follows a conflict, may have 10,000 operations. Testing and setting each of
/// these keys would take more.
mod many_keys {
    use super::*;

    const KEYS: usize = 5_100;

    fn status_with(value: u32) -> Value {
        (0..KEYS).map(|number| (format!("k{number}"), value)).collect()
    }

    #[on::create(labels = "by=create")]
    #[on::reconcile(labels = "by=reconcile", field = "spec")]
    async fn count(_widget: &Widget, journal: Journal) -> Value {
        journal.note("counting");
        journal.until_set("go").await;
        status_with(1)
    }

    async fn the_result_is_stored_after_a_conflict(by: &str) {
        let harness = harness!();
        let widgets = harness.widgets();
        harness.create("w", json!({"metadata": {"labels": {"by": by}}})).await;
        widgets.patch("w/status", json!({"status": status_with(0)})).await.unwrap();
        let _running = harness.start_operator().await;
        harness.journal().until("counting").await;

        // The operator must not learn of the other write before it sends its own.
        let stall = harness.inject_checked(Fault::stall().on(|request| request.is_watch()));
        widgets.patch("w/status", json!({"status": {"other": true}})).await.unwrap();
        stall.until_fired().await;
        harness.journal().set("go");
        let has_conflict =
            async || harness.requests().await.into_iter().find(|request| request.code == 409);
        until("a conflict", has_conflict).await.unwrap();
        drop(stall);

        harness.advance(Duration::from_secs(2)).await.unwrap();
        let widget = widgets.get("w").await.unwrap().unwrap();
        let status = widget["status"].as_object().unwrap();
        assert_eq!(status.values().filter(|value| **value == 1).count(), KEYS);
        assert_eq!(status["other"], true);
        assert_eq!(harness.journal().lines(), ["counting"]);
    }

    #[tokio::test]
    async fn a_create_handlers_result_is_stored_after_a_conflict() {
        the_result_is_stored_after_a_conflict("create").await;
    }

    #[tokio::test]
    async fn a_reconcilers_result_is_stored_after_a_conflict() {
        the_result_is_stored_after_a_conflict("reconcile").await;
    }
}

mod corrected {
    use super::*;

    #[on::update("test.example.com", "v1", "ports", field = "spec.port", condition = "Ready")]
    async fn publish(object: &DynamicObject) -> Value {
        json!({"id": "i-1", "port": object.data["spec"]["port"]})
    }

    #[tokio::test]
    async fn what_was_invalid_no_longer_counts_once_the_handler_has_succeeded_again() {
        let harness = harness!();
        let status = json!({"properties": {"port": {"type": "integer"}}});
        let version = json!({"schema": {"openAPIV3Schema": {"properties": {"status": status}}}});
        harness.install(crd("Port", json!({}), version)).await;
        let _running = harness.start_operator().await;
        let ports = harness.at("/apis/test.example.com/v1/namespaces/NS/ports");
        let port =
            json!({"apiVersion": "test.example.com/v1", "kind": "Port", "metadata": {"name": "p"}});
        ports.create(port).await.unwrap();
        ports.until("p", |port| !record(port).is_null()).await.unwrap();

        ports.patch("p", json!({"spec": {"port": "http"}})).await.unwrap();
        ports
            .until("p", |port| condition(port, "Ready")["reason"] == "ResultNotStored")
            .await
            .unwrap();
        ports.patch("p", json!({"spec": {"port": null}})).await.unwrap();
        let port =
            ports.until("p", |port| condition(port, "Ready")["status"] == "True").await.unwrap();
        assert_eq!(port["status"]["id"], "i-1");
    }
}
