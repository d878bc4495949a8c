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
async fn is_handled_beside(disturb: impl AsyncFn(&Scene<'_>, usize)) {
    let scene = scene!();
    let proxy = FaultProxy::start(scene.plane).await.unwrap();
    let _distance = proxy.inject(Fault::latency(Duration::from_millis(200)));
    scene.create("w", json!({"spec": {"size": 1}})).await;
    // The first round may replace the whole status, so it comes before ours.
    disturb(&scene, 0).await;
    let _running = scene.spawn(scene.operator(), proxy.client(&scene.user).unwrap());
    let disturbing = async {
        for round in 1.. {
            disturb(&scene, round).await;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let life = async {
        for size in 1..=2 {
            scene.set_spec("w", json!({"size": size})).await;
            let is_done = |widget: &Value| {
                widget["status"]["size"] == size
                    && widget["metadata"]["annotations"]["example.com/size"] == format!("<{size}&>")
                    && condition(widget, "Ready")["status"] == "True"
            };
            scene.widgets.until("w", is_done).await.unwrap();
        }
        scene.widgets.delete("w").await.unwrap();
        scene.widgets.until_gone("w").await.unwrap();
    };
    tokio::select! { () = disturbing => {}, () = life => {} }
    assert_eq!(scene.journal.lines(), ["resize 1", "resize 2", "delete"]);
    assert!(scene.requests().await.iter().any(|request| request.code == 409));
    assert_eq!(scene.complaints(), [""; 0]);
}

#[tokio::test]
async fn one_is_handled_while_its_status_changes() {
    is_handled_beside(async |scene, round| {
        drop(scene.widgets.patch("w/status", json!({"status": {"busy": round}})).await)
    })
    .await;
}

#[tokio::test]
async fn one_is_handled_while_its_spec_and_its_annotations_change() {
    let change = |round: usize| json!({"spec": {"busy": round}, "metadata": {"annotations": {"busy": round.to_string()}}});
    is_handled_beside(async |scene, round| drop(scene.widgets.patch("w", change(round)).await))
        .await;
}

#[tokio::test]
async fn one_is_handled_while_another_condition_changes() {
    let disturb = async |scene: &Scene<'_>, round: usize| {
        let own = json!({"type": "Busy", "round": round});
        let operation = match round {
            0 => json!({"op": "add", "path": "/status", "value": {"conditions": [own]}}),
            _ => json!({"op": "replace", "path": "/status/conditions/0", "value": own}),
        };
        let request = http::Request::patch(WIDGETS.replace("NS", &scene.namespace) + "/w/status");
        let request = request.header("content-type", "application/json-patch+json");
        let request = request.body(json!([operation]).to_string().into_bytes()).unwrap();
        drop(scene.plane.client().unwrap().request_text(request).await);
    };
    is_handled_beside(disturb).await;
}

#[tokio::test]
async fn a_record_that_keeps_being_wiped_is_written_less_often_with_one_warning() {
    let scene = scene!();
    let _running = scene.start().await;
    scene.create("w", json!({})).await;
    let mut wipes = 0;
    while !scene.log().contains("keeps being undone") {
        scene.until_recorded("w", "resize/create").await;
        scene
            .widgets
            .patch("w", json!({"metadata": {"annotations": {RECORD: null}}}))
            .await
            .unwrap();
        wipes += 1;
        assert!(wipes < 30, "there is no brake");
    }
    scene.until_recorded("w", "resize/create").await;
    scene.set_spec("w", json!({"size": 1})).await;
    scene.journal.until("resize 1").await;
    assert_eq!((scene.journal.count("resize"), scene.complaints().len()), (2, 1));
}
