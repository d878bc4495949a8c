//! `Operator::kstatus`. The `database` example has the test of a whole life.

use operator_tests::*;

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "kstatus.example.com", version = "v1", kind = "Pump", namespaced)]
struct PumpSpec {
    mode: String,
}

#[on::create(condition = "Ready", backoff = "1h")]
#[on::update(condition = "Ready", backoff = "1h")]
async fn prime(pump: &Pump, journal: Journal) -> Result<()> {
    match &*pump.spec.mode {
        "slow" => journal.until_set("go").await,
        "waiting" => {
            bail!(Waiting::new("for water").reason("Dry").after(Duration::from_secs(3600)))
        }
        "broken" => bail!(Permanent::new("no impeller")),
        _ => {}
    }
    Ok(())
}

#[on::delete]
async fn drain(_pump: &Pump, journal: Journal) {
    journal.until_set("drained").await;
}

/// The conditions as `type=status/reason`, if the status speaks of the current generation.
fn summary(pump: &Value) -> Option<String> {
    let all = ["Ready", "Reconciling", "Stalled"].map(|kind| condition(pump, kind));
    let all = all.iter().filter(|it| !it.is_null());
    let said: Vec<_> =
        all.map(|it| format!("{}={}/{}", it["type"], it["status"], it["reason"])).collect();
    (pump["status"]["observedGeneration"] == pump["metadata"]["generation"])
        .then(|| said.join(" ").replace('"', ""))
}

#[tokio::test]
async fn a_type_with_no_status_gets_one_that_follows_its_handlers() {
    let harness = harness!();
    let _running =
        harness.run(harness.operator().crd::<Pump>().kstatus::<Pump>().install_crds()).await;
    let pumps = harness.at("/apis/kstatus.example.com/v1/namespaces/NS/pumps");
    let created =
        pumps.create(json!(Pump::new("p", PumpSpec { mode: "slow".into() }))).await.unwrap();
    assert_eq!(created["status"], json!({"observedGeneration": -1}));
    let begun =
        pumps.until("p", |pump| condition(pump, "Reconciling")["status"] == "True").await.unwrap();
    assert_eq!(summary(&begun), None);
    harness.journal().set("go");
    for (mode, wanted) in [
        ("slow", "Ready=True/Succeeded"),
        ("waiting", "Ready=False/Dry Reconciling=True/Dry"),
        ("broken", "Ready=False/Failed Stalled=True/Failed"),
        ("fine", "Ready=True/Succeeded"),
    ] {
        pumps.patch("p", json!({"spec": {"mode": mode}})).await.unwrap();
        let pump = pumps.until("p", |pump| summary(pump).is_some()).await.unwrap();
        assert_eq!(summary(&pump).unwrap(), wanted);
    }
    pumps.delete("p").await.unwrap();
    pumps
        .until("p", |pump| summary(pump).is_some_and(|it| it == "Ready=False/Deleting"))
        .await
        .unwrap();
    harness.journal().set("drained");
    pumps.until_gone("p").await.unwrap();
}
