//! `vary` finds each planted bug, and passes its repair.

use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{ConfigMap, Pod},
};
use operator_testkit::{HarnessBuilder, PodBehavior};
use operator_tests::*;

use super::planted::{Planted, TURNS, map, report, thing};

async fn varied<O: Fn() -> Operator + Send + Sync + 'static>(
    builder: HarnessBuilder,
    operator: fn(bool) -> O,
    yaml: String,
) -> String {
    report(async |is_planted| builder.clone().vary(operator(is_planted), &yaml).await).await
}

mod child_stays {
    use super::*;
    thing!("Stay" as Stay { banner: Option<String> });

    #[on::reconcile]
    async fn keep(thing: &Thing, maps: Children<ConfigMap>, planted: State<Planted>) -> Result<()> {
        match &thing.spec.banner {
            Some(banner) => maps.apply(map("banner", banner)?).await.map(drop),
            None if planted.0 => Ok(()),
            None => maps.sync([]).await.map(drop),
        }
    }

    #[tokio::test]
    async fn when_its_field_is_unset() {
        assert_says!(
            varied(Harness::builder(), operator, yaml(json!({}))).await,
            r#"With spec.banner from unset to "a-vary" to unset:"#,
            "configmaps banner exists, and a new object has no such object"
        );
    }

    #[tokio::test]
    async fn and_a_replay_makes_that_edit_alone() {
        if std::env::var_os("OPERATOR_TESTKIT_REPLAY").is_some() {
            return Harness::builder().vary(operator(true), &yaml(json!({}))).await.unwrap();
        }
        let mut test = std::process::Command::new(std::env::current_exe().unwrap());
        test.env("OPERATOR_TESTKIT_REPLAY", r#"spec.banner from unset to "b-vary" to unset"#);
        let output =
            test.args(["and_a_replay_makes_that_edit_alone", "--nocapture"]).output().unwrap();
        assert_says!(
            String::from_utf8_lossy(&output.stderr),
            "trying 1 edit",
            "b-vary",
            "banner exists"
        );
    }
}

mod unread {
    use super::*;
    thing!("Unread" as Unread { size: u32, fast: Option<bool> });

    #[on::reconcile]
    async fn keep(thing: &Thing, maps: Children<ConfigMap>, planted: State<Planted>) -> Result<()> {
        let is_fast = !planted.0 && thing.spec.fast == Some(true);
        maps.apply(map("a", format!("{} {is_fast}", thing.spec.size))?).await.map(drop)
    }

    #[tokio::test]
    async fn a_field_is_never_read() {
        let yaml = yaml(json!({"size": 1}));
        assert_says!(
            varied(Harness::builder(), operator, yaml.clone()).await,
            "spec.fast changes nothing"
        );
        let _turn = TURNS.acquire().await;
        Harness::builder().ignore("spec.fast").vary(operator(true), &yaml).await.unwrap();
    }
}

mod only_at_creation {
    use super::*;
    thing!("Early" as Early { size: u32 });

    #[on::create]
    #[on::update]
    async fn size(
        thing: &Thing,
        attempt: Attempt,
        maps: Children<ConfigMap>,
        planted: State<Planted>,
    ) -> Result<()> {
        if !planted.0 || attempt.cause() == Cause::Create {
            maps.apply(map("a", thing.spec.size)?).await?;
        }
        Ok(())
    }

    #[tokio::test]
    async fn a_value_is_used_once() {
        assert_says!(
            varied(Harness::builder(), operator, yaml(json!({"size": 1}))).await,
            "With spec.size from 1 to 2:",
            r#"configmaps a: data.key is "1", and in a new object "2""#
        );
    }
}

mod stuck_pods {
    use super::*;
    thing!("Stuck" as Stuck { image: String });

    #[on::reconcile]
    async fn keep(
        thing: &Thing,
        sets: Children<StatefulSet>,
        members: Members,
        planted: State<Planted>,
    ) -> Result<()> {
        let mut set = workloads::workload("StatefulSet", workloads::with_image(&thing.spec.image));
        set["metadata"]["name"] = "a".into();
        let set = serde_json::from_value(set)?;
        if planted.0 {
            sets.apply(set).await.map(drop)
        } else {
            members.apply(set).await?.roll().await
        }
    }

    #[tokio::test]
    async fn a_bad_image_cannot_be_taken_back() {
        let by_image = |pod: &Pod| match json!(pod)["spec"]["containers"][0]["image"].as_str() {
            Some("app:bad") => PodBehavior::CrashLoop,
            _ => PodBehavior::Ready,
        };
        let builder = Harness::builder().pods(by_image).values("spec.image", ["app:2", "app:bad"]);
        assert_says!(
            varied(builder, operator, yaml(json!({"image": "app:1"}))).await,
            r#"With spec.image from "app:1" to "app:bad" to "app:1":"#,
            "going back does not recover: StatefulSet a has pods that are not ready"
        );
    }
}

mod poisoned {
    use super::*;
    thing!("Poison" as Poison { size: u32 });

    #[on::reconcile]
    async fn keep(thing: &Thing, edit: Edit, planted: State<Planted>) -> Result<()> {
        let is_marked = thing.status.as_ref().is_some_and(|it| it.note.as_deref() == Some("0"));
        ensure!(!(planted.0 && is_marked), "it has had the size 0");
        edit.status(json!({"note": thing.spec.size.to_string()}));
        ensure!(thing.spec.size > 0, "it has no size");
        Ok(())
    }

    #[tokio::test]
    async fn a_bad_value_cannot_be_taken_back() {
        assert_says!(
            varied(Harness::builder(), operator, yaml(json!({"size": 1}))).await,
            "With spec.size from 1 to 0 to 1:",
            "going back does not recover: keep/reconcile has not finished for a: it has had the size 0"
        );
    }

    #[tokio::test]
    async fn bad_input_says_what_to_do() {
        let _turn = TURNS.acquire().await;
        let map = "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}";
        for (builder, yaml, expected) in [
            (Harness::builder(), map.into(), "needs an object of a CRD"),
            (Harness::builder(), yaml(json!({"size": 0})), "does not get well"),
            (
                Harness::builder().values("spec.sise", [1]),
                yaml(json!({"size": 1})),
                "the fields are spec.size",
            ),
            (
                Harness::builder().values("spec.size", [0, -1]),
                yaml(json!({"size": 1})),
                "0 of 1 fields have passed. These were not tried; give them valid `values`:\n  spec.size",
            ),
        ] {
            assert_says!(builder.vary(operator(false), &yaml).await.unwrap_err(), expected);
        }
    }
}

mod reversal {
    use super::*;
    thing!("Reversal" as Reversal { size: u32 });

    /// An update handler does not run for an edit that is taken back before the operator looks.
    #[on::create]
    #[on::update]
    async fn observe(thing: &Thing, maps: Children<ConfigMap>, edit: Edit) -> Result<()> {
        edit.annotation("seen", thing.metadata.generation.unwrap_or_default().to_string());
        maps.apply(map("a", thing.spec.size)?).await.map(drop)
    }

    #[on::reconcile]
    async fn report_progress(thing: &Thing, planted: State<Planted>) -> Status {
        let seen = thing.annotations().get("seen").and_then(|seen| seen.parse().ok());
        let is_behind = planted.0 && seen != thing.metadata.generation;
        Status { note: Some(if is_behind { "Updating" } else { "Done" }.into()) }
    }

    #[tokio::test]
    async fn an_edit_and_its_reversal_are_missed_together() {
        let builder = Harness::builder().ignore("metadata.annotations.seen");
        assert_says!(
            varied(builder, operator, yaml(json!({"size": 1}))).await,
            "With spec.size from 1 to 2 (unseen) to 1:",
            r#"status.note is "Updating", and in a new object "Done""#
        );
    }
}

mod panics {
    use super::*;
    thing!("Panic" as Panic { parts: u32 });

    #[on::reconcile]
    async fn share(thing: &Thing, planted: State<Planted>) -> Result<Status> {
        ensure!(planted.0 || thing.spec.parts > 0, Permanent::new("spec.parts must not be 0"));
        Ok(Status { note: Some((12 / thing.spec.parts).to_string()) })
    }

    #[tokio::test]
    async fn a_value_makes_it_panic() {
        let report = varied(Harness::builder(), operator, yaml(json!({"parts": 1}))).await;
        assert_says!(report, "With spec.parts 0:", "share/reconcile panicked", "divide by zero");
    }
}

mod looping {
    use super::*;
    thing!("Loop" as Loop { audited: Option<bool> });

    #[on::reconcile]
    async fn audit(thing: &Thing, client: Client, planted: State<Planted>) -> Result<()> {
        let mark = if planted.0 { fastrand::u64(..).to_string() } else { "yes".into() };
        let mark = thing.spec.audited.filter(|is_audited| *is_audited).map(|_| mark);
        let patch = kube::api::Patch::Merge(json!({"metadata": {"annotations": {"audit": mark}}}));
        let things = Api::<Thing>::namespaced(client, &thing.namespace().unwrap());
        things.patch("a", &Default::default(), &patch).await?;
        Ok(())
    }

    #[tokio::test]
    async fn a_value_makes_it_write_in_a_loop() {
        let report = varied(Harness::builder(), operator, yaml(json!({}))).await;
        assert_says!(report, "With spec.audited true:", "it writes in a loop");
    }
}

mod undrained {
    use super::*;
    thing!("Drain" as Drain { #[schemars(range(min = 1, max = 3))] replicas: u32 });

    #[on::reconcile]
    async fn keep(
        thing: &Thing,
        members: Members,
        client: Client,
        planted: State<Planted>,
    ) -> Result<()> {
        let mut set = workloads::workload("StatefulSet", json!({"replicas": thing.spec.replicas}));
        set["metadata"]["name"] = "a".into();
        let set = members.apply(serde_json::from_value(set)?).await?;
        if let Some(member) = set.next_to_stop(|_| false).await? {
            if member.is_leaving() && !planted.0 && !member.pod().labels().contains_key("drained") {
                let pods = Api::<Pod>::namespaced(client, &thing.namespace().unwrap());
                let patch =
                    kube::api::Patch::Merge(json!({"metadata": {"labels": {"drained": ""}}}));
                pods.patch(&member.pod().name_any(), &Default::default(), &patch).await?;
                bail!(Waiting::new("it is being drained"));
            }
            member.stop().await?;
        }
        set.require_ready()
    }

    #[tokio::test]
    async fn a_scale_down_has_no_drain() {
        let is_drained_first = |pods: &[Pod]| {
            pods.iter().all(|it| {
                it.metadata.deletion_timestamp.is_none() || it.labels().contains_key("drained")
            })
        };
        let builder = Harness::builder()
            .pods(|_| PodBehavior::Ready)
            .always("drained first", is_drained_first);
        assert_says!(
            varied(builder, operator, yaml(json!({"replicas": 2}))).await,
            "With spec.replicas from 2 to 1:",
            r#"`always("drained first")` is broken"#,
            "a-1 is being deleted"
        );
    }
}

mod sound {
    use super::*;
    thing!("Sound" as Sound { #[schemars(extend("format" = "date-time"))] expires: String, extra: Option<u32> });

    #[on::reconcile(debounce = "300ms")]
    async fn keep(thing: &Thing, maps: Children<ConfigMap>) -> Result<()> {
        maps.apply(map("a", &thing.spec.expires)?).await.map(drop)
    }

    fn is_one(thing: &Thing) -> bool {
        thing.spec.extra == Some(1)
    }

    #[on::reconcile(when = is_one)]
    async fn refuse(_thing: &Thing) -> Result<()> {
        bail!(Permanent::new("1 is not allowed"))
    }

    #[tokio::test]
    async fn a_debounce_a_copied_time_and_a_handler_that_stops_matching_are_no_findings() {
        let _turn = TURNS.acquire().await;
        let yaml = yaml(json!({"expires": "2030-01-01T00:00:00Z"}));
        Harness::builder().vary(operator(false), &yaml).await.unwrap();
    }
}
