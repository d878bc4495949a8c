//! An object that an earlier release created, and that the next release cannot decode.

use operator_tests::*;

/// The next release's Widget, which requires a zone.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]
#[kube(group = "test.example.com", version = "v1", kind = "Widget", namespaced)]
#[kube(root = "Zoned", schema = "disabled")]
struct ZonedSpec {
    zone: String,
}

macro_rules! releases {
    ($($module:ident: $type:ident, #[$delete:meta];)*) => {$(
        mod $module {
            use super::*;

            #[on::create(condition = "Ready")]
            async fn provision(_widget: &$type) {}

            #[$delete]
            async fn deprovision(widget: &$type, journal: Journal) {
                journal.note(format!("delete {}", widget.name_any()));
            }
        }
    )*};
}

releases! {
    first: Widget, #[on::delete];
    next: Zoned, #[on::delete];
    optional: Zoned, #[on::delete(optional)];
    ignoring: Zoned, #[on::delete(errors = "ignore")];
}

async fn start(harness: &Harness, module: &str) -> RunningOperator {
    let operator = Operator::new(OPERATOR)
        .module(format!("{}::{module}", module_path!()))
        .state(harness.journal())
        .namespace(harness.namespace())
        .health_addr(([127, 0, 0, 1], 0).into());
    harness.run(operator).await
}

async fn create_under_the_first_release(harness: &Harness) {
    let running = start(harness, "first").await;
    harness.create("w", json!({})).await;
    harness.settle().await.unwrap();
    running.stop().await.unwrap();
}

/// Asserts that an hour later the Widget still has its finalizer, and says why it is not handled.
async fn assert_is_kept(harness: &Harness) {
    harness.advance(Duration::from_secs(3600)).await.unwrap();
    let widget = harness.widgets().get("w").await.unwrap();
    let widget = widget.expect("the Widget went without its delete handler");
    assert_eq!(finalizers(&widget), [FINALIZER]);
    let ready = condition(&widget, "Ready");
    assert_eq!(ready["status"], "False");
    assert_eq!(ready["reason"], "Undecodable");
    assert_says!(ready["message"], "zone", "uninstall");
}

#[tokio::test]
async fn its_condition_says_so_until_an_edit_mends_it() {
    let harness = harness!();
    create_under_the_first_release(&harness).await;
    let _running = start(&harness, "next").await;
    assert_is_kept(&harness).await;
    harness.set_spec("w", json!({"zone": "a"})).await;
    let is_ready = |widget: &Value| condition(widget, "Ready")["status"] == "True";
    harness.widgets().until("w", is_ready).await.unwrap();
    assert_eq!(harness.calls_of("provision").len(), 1);
}

#[tokio::test]
async fn its_deletion_waits_for_an_edit_and_holds_up_no_other_object() {
    let harness = harness!();
    create_under_the_first_release(&harness).await;
    let _running = start(&harness, "next").await;
    harness.widgets().delete("w").await.unwrap();
    assert_is_kept(&harness).await;

    harness.create("other", json!({"spec": {"zone": "a"}})).await;
    harness.until_recorded("other", "provision/create").await;
    harness.widgets().delete("other").await.unwrap();
    harness.widgets().until_gone("other").await.unwrap();

    harness.set_spec("w", json!({"zone": "a"})).await;
    harness.widgets().until_gone("w").await.unwrap();
    assert_eq!(harness.journal().lines(), ["delete other", "delete w"]);
}

#[tokio::test]
async fn its_deletion_during_downtime_waits_through_a_restart_for_the_rollback() {
    let harness = harness!();
    create_under_the_first_release(&harness).await;
    harness.widgets().delete("w").await.unwrap();
    for _ in 0..2 {
        let running = start(&harness, "next").await;
        assert_is_kept(&harness).await;
        running.stop().await.unwrap();
    }
    let _running = start(&harness, "first").await;
    harness.widgets().until_gone("w").await.unwrap();
    assert_eq!(harness.journal().lines(), ["delete w"]);
}

#[tokio::test]
async fn it_goes_if_the_delete_handler_is_optional_or_ignores_errors() {
    for module in ["optional", "ignoring"] {
        let harness = harness!();
        create_under_the_first_release(&harness).await;
        let _running = start(&harness, module).await;
        harness.widgets().delete("w").await.unwrap();
        harness.widgets().until_gone("w").await.unwrap();
        assert_eq!(harness.journal().lines(), [""; 0]);
    }
}

mod lost_status {
    use super::*;

    #[derive(Deserialize)]
    struct Disk {
        status: Option<DiskStatus>,
    }

    #[derive(Deserialize)]
    struct DiskStatus {
        id: String,
        #[serde(rename = "size")]
        _size: u32,
    }

    #[on::create("test.example.com", "v1", "widgets")]
    async fn provision(_disk: &Disk) -> Value {
        json!({"id": "i-1", "size": 1})
    }

    #[on::delete("test.example.com", "v1", "widgets")]
    async fn deprovision(disk: &Disk, journal: Journal) {
        journal.note(format!("{:?}", disk.status.as_ref().map(|status| &status.id)));
    }

    #[tokio::test]
    async fn a_delete_handler_is_not_called_without_the_status_that_has_the_id() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        for (name, size) in [("wrong", json!("large")), ("missing", Value::Null)] {
            let status = format!("{name}/status");
            harness.create(name, json!({})).await;
            harness.until_recorded(name, "provision/create").await;
            harness.widgets().patch(&status, json!({"status": {"size": size}})).await.unwrap();
            harness.widgets().delete(name).await.unwrap();
            harness.until_logged(&format!("uninstall widgets.test.example.com/{name}")).await;
            harness.widgets().patch(&status, json!({"status": {"size": 1}})).await.unwrap();
            harness.widgets().until_gone(name).await.unwrap();
        }
        assert_eq!(harness.journal().lines(), [r#"Some("i-1")"#; 2]);
    }
}

mod broken_by_an_edit {
    use super::*;

    #[on::create]
    async fn provision(_widget: &Widget, edit: Edit, journal: Journal) -> Value {
        journal.note("create");
        journal.until_set("go").await;
        edit.annotation("zone", "z-1");
        json!({"id": "i-1"})
    }

    #[on::delete]
    async fn deprovision(widget: &Widget, journal: Journal) {
        let status = widget.status.clone().unwrap_or_default();
        let zone = widget.annotations().get("zone").cloned().unwrap_or_default();
        journal.note(format!("delete {} in {zone} of size {}", status["id"], widget.spec.size));
    }

    async fn break_and_delete(harness: &Harness) {
        harness.set_spec("w", json!({"size": "big"})).await;
        harness.journal().set("go");
        harness.until_recorded("w", "provision/create").await;
        harness.widgets().delete("w").await.unwrap();
        harness.widgets().until_gone("w").await.unwrap();
        assert_eq!(harness.journal().lines(), ["create", r#"delete "i-1" in z-1 of size 7"#]);
    }

    #[tokio::test]
    async fn after_the_create_handler_the_delete_handler_gets_the_stored_id() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.journal().set("go");
        harness.create("w", json!({"spec": {"size": 7}})).await;
        harness.until_recorded("w", "provision/create").await;
        break_and_delete(&harness).await;
    }

    #[tokio::test]
    async fn during_the_create_handler_the_delete_handler_gets_the_stored_id() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({"spec": {"size": 7}})).await;
        harness.journal().until("create").await;
        break_and_delete(&harness).await;
    }

    #[tokio::test]
    async fn the_delete_handler_gets_an_id_that_waits_to_be_stored() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        let outage = Fault::reply(503, "busy").on(|request| request.uri.contains("/status"));
        let _outage = harness.inject_checked(outage);
        harness.create("w", json!({"spec": {"size": 7}})).await;
        harness.journal().until("create").await;
        break_and_delete(&harness).await;
    }
}
