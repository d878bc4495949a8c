//! A handler is a plain function, and its extractors can be built with no cluster.

use k8s_openapi::api::core::v1::ConfigMap;
use operator_runtime::extract::OldValue;
use operator_tests::*;

fn widget(size: u32) -> Widget {
    let mut widget = Widget::new("w", Default::default());
    widget.spec.size = size;
    widget
}

#[on::update]
async fn grow(
    widget: &Widget,
    old: Old<Widget>,
    steps: Steps,
    maps: Children<ConfigMap>,
    attempt: Attempt,
    runs: Memo<u32>,
) -> Result<u32> {
    let from = steps
        .run("note", async {
            *runs.lock() += 1;
            Ok(old.get().map_or(0, |old| old.spec.size))
        })
        .await?;
    ensure!(attempt.count() > 1, "not at the first attempt");
    let map = |n| serde_json::from_value(json!({"metadata": {"name": format!("m{n}")}}));
    maps.sync((from..widget.spec.size).map(map).collect::<Result<Vec<_>, _>>()?).await?;
    Ok(from)
}

#[tokio::test]
async fn steps_resume_and_children_are_kept_in_memory() {
    let (steps, maps, runs, first) =
        (Steps::default(), Children::default(), Memo::new(0), Attempt::new(Cause::Update));
    let error = grow(
        &widget(3),
        Old::new(Some(widget(1))),
        steps.clone(),
        maps.clone(),
        first.clone(),
        runs.clone(),
    )
    .await
    .unwrap_err();
    let from = grow(
        &widget(3),
        Old::new(None),
        steps.next_attempt(),
        maps.clone(),
        first.after_failure(error.to_string()),
        runs.clone(),
    )
    .await;
    assert_eq!((from.unwrap(), *runs.lock(), steps.finished()), (1, 1, vec!["note".into()]));
    assert_eq!(maps.list().iter().map(ResourceExt::name_any).collect::<Vec<_>>(), ["m1", "m2"]);
    assert_says!(steps.run("note", async { Ok(0) }).await.unwrap_err(), "is run twice");
}

#[tokio::test]
async fn the_other_extractors_answer_from_what_they_are_given() {
    let diff = Diff::between(&widget(1), &widget(2));
    assert_eq!(
        (diff.len(), diff.get("spec.size").unwrap().old_value()),
        (1, &OldValue::Value(json!(1)))
    );
    assert!(diff.touches("spec") && !diff.touches("spec.mode"));

    let cache: Cache<Widget> = [widget(4)].into_iter().collect();
    assert_eq!((cache.get("w").unwrap().spec.size, cache.list_in("elsewhere").len()), (4, 0));
    assert_eq!(Live::fixed(&widget(5)).get().unwrap().spec.size, 5);

    let (stop, set) = Stop::manual();
    set();
    assert!(!stop.sleep(Duration::from_secs(3600)).await);
}
