//! Objects that others keep writing to.

use operator_tests::*;

#[on::create(condition = "Ready")]
#[on::update(field = "spec.size", condition = "Ready")]
async fn resize(widget: &Widget, edit: Edit, journal: Journal) -> Value {
    journal.note(format!("resize {}", widget.spec.size));
    // Go escapes these, and the server compares the escaped text.
    edit.annotation("example.com/size", format!("<{}&>", widget.spec.size));
    json!({"size": widget.spec.size})
}

#[on::delete]
async fn clean_up(_widget: &Widget, journal: Journal) {
    journal.note("delete");
}

/// Creates, edits and deletes a Widget, while `disturb` writes to it before each write of the
/// operator's.
async fn is_handled_beside(disturb: impl AsyncFn(&Harness, usize)) {
    let harness = harness!();
    let _distance = harness.inject_checked(Fault::latency(Duration::from_millis(200)));
    harness.create("w", json!({"spec": {"size": 1}})).await;
    // The first round may replace the whole status, so it comes before ours.
    disturb(&harness, 0).await;
    let _running = harness.spawn(harness.operator()).unwrap();
    let disturbing = async {
        for round in 1.. {
            disturb(&harness, round).await;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let life = async {
        for size in 1..=2 {
            harness.set_spec("w", json!({"size": size})).await;
            let is_done = |widget: &Value| {
                widget["status"]["size"] == size
                    && widget["metadata"]["annotations"]["example.com/size"] == format!("<{size}&>")
                    && condition(widget, "Ready")["status"] == "True"
            };
            harness.widgets().until("w", is_done).await.unwrap();
        }
        harness.widgets().delete("w").await.unwrap();
        harness.widgets().until_gone("w").await.unwrap();
    };
    tokio::select! { () = disturbing => {}, () = life => {} }
    assert_eq!(harness.journal().lines(), ["resize 1", "resize 2", "delete"]);
    assert!(harness.requests().await.iter().any(|request| request.code == 409));
    assert_eq!(harness.complaints(), [""; 0]);
}

#[tokio::test]
async fn one_is_handled_while_its_status_changes() {
    is_handled_beside(async |harness, round| {
        drop(harness.widgets().patch("w/status", json!({"status": {"busy": round}})).await)
    })
    .await;
}

#[tokio::test]
async fn one_is_handled_while_its_spec_and_its_annotations_change() {
    let change = |round: usize| {
        json!({
            "spec": {"busy": round},
            "metadata": {"annotations": {"busy": round.to_string()}},
        })
    };
    is_handled_beside(async |harness, round| {
        drop(harness.widgets().patch("w", change(round)).await)
    })
    .await;
}

#[tokio::test]
async fn one_is_handled_while_another_condition_changes() {
    let disturb = async |harness: &Harness, round: usize| {
        let own = json!({"type": "Busy", "round": round});
        let operation = match round {
            0 => json!({"op": "add", "path": "/status", "value": {"conditions": [own]}}),
            _ => json!({"op": "replace", "path": "/status/conditions/0", "value": own}),
        };
        let request =
            http::Request::patch(WIDGETS.replace("NS", harness.namespace()) + "/w/status");
        let request = request.header("content-type", "application/json-patch+json");
        let request = request.body(json!([operation]).to_string().into_bytes()).unwrap();
        drop(harness.plane().client().unwrap().request_text(request).await);
    };
    is_handled_beside(disturb).await;
}

#[tokio::test]
async fn a_record_that_keeps_being_wiped_is_written_less_often_with_one_warning() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    harness.create("w", json!({})).await;
    let mut wipes = 0;
    while !harness.log().contains("keeps being undone") {
        harness.until_recorded("w", "resize/create").await;
        harness
            .widgets()
            .patch("w", json!({"metadata": {"annotations": {RECORD: null}}}))
            .await
            .unwrap();
        wipes += 1;
        assert!(wipes < 30, "there is no brake");
    }
    harness.until_recorded("w", "resize/create").await;
    harness.set_spec("w", json!({"size": 1})).await;
    harness.journal().until("resize 1").await;
    assert_eq!((harness.journal().count("resize"), harness.complaints().len()), (2, 1));
}
