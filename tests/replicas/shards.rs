//! `--shards`.

use std::collections::HashSet;

use operator_tests::*;
use parking_lot::Mutex;

use crate::fixture_in;

pub struct Replica(pub &'static str);

/// The objects that some handler is working on.
type Busy = Arc<Mutex<HashSet<String>>>;

pub fn operator(harness: &Harness, name: &'static str) -> Operator {
    // No Lease runs out during a test, so each move is a handover.
    harness
        .operator()
        .shards(8)
        .lease_duration(Duration::from_secs(600))
        .own_namespace(harness.namespace())
        .state(Replica(name))
}

pub async fn until_shares(harness: &Harness, wanted: &[usize]) {
    let leases = harness.at("/apis/coordination.k8s.io/v1/namespaces/NS/leases");
    let shares = async || {
        let mut holders: Vec<_> = leases
            .list()
            .await
            .unwrap()
            .iter()
            .filter(|lease| lease["metadata"]["name"].to_string().contains("-shard-"))
            .map(|lease| lease["spec"]["holderIdentity"].as_str().unwrap().to_owned())
            .collect();
        holders.sort();
        let mut shares: Vec<_> = holders
            .chunk_by(|one, other| one == other)
            .filter(|same| !same[0].is_empty())
            .map(<[_]>::len)
            .collect();
        shares.sort();
        (shares == wanted).then_some(())
    };
    until(&format!("the shares {wanted:?}"), shares).await.unwrap();
}

mod moving {
    use super::*;

    #[on::create]
    #[on::update(field = "spec.size")]
    async fn copy(
        widget: &Widget,
        attempt: Attempt,
        replica: State<Replica>,
        busy: State<Busy>,
        journal: Journal,
    ) -> Value {
        let name = widget.name_any();
        if !busy.lock().insert(name.clone()) {
            journal.note(format!("overlap {name}"));
        }
        journal.note(format!("{} {:?} {name} {}", replica.0, attempt.cause(), widget.spec.size));
        tokio::time::sleep(Duration::from_millis(150)).await;
        busy.lock().remove(&name);
        json!({"size": widget.spec.size})
    }

    #[tokio::test]
    async fn from_one_replica_to_three_and_back_under_load_no_run_is_lost_repeated_or_overlaps() {
        const OBJECTS: usize = 80;
        let (harness, busy) = (harness!(), Busy::default());
        harness.create_many(OBJECTS).await;
        let _first = harness.run(operator(&harness, "a").state(busy.clone())).await;
        until_shares(&harness, &[8]).await;
        let load = async {
            for size in 1000.. {
                harness.set_spec(&format!("w{}", size * 7 % OBJECTS), json!({"size": size})).await;
                tokio::time::sleep(Duration::from_millis(15)).await;
                if harness.journal().is_set("enough") {
                    break;
                }
            }
        };
        let scaling = async {
            let second = harness.run(operator(&harness, "b").state(busy.clone())).await;
            let third = harness.run(operator(&harness, "c").state(busy.clone())).await;
            until_shares(&harness, &[2, 3, 3]).await;
            harness.journal().until_count("b Update", 10).await;
            harness.journal().until_count("c Update", 10).await;
            tokio::try_join!(second.stop(), third.stop()).unwrap();
            until_shares(&harness, &[8]).await;
            harness.journal().set("enough");
        };
        tokio::join!(load, scaling);
        for n in 0..OBJECTS {
            harness
                .widgets()
                .until(&format!("w{n}"), |widget| {
                    widget["status"]["size"] == widget["spec"]["size"]
                })
                .await
                .unwrap();
        }
        assert_eq!(harness.journal().starting_with("overlap"), [""; 0]);
        let runs: Vec<_> =
            harness.journal().lines().iter().map(|line| line[2..].to_owned()).collect();
        assert_eq!(runs.iter().collect::<HashSet<_>>().len(), runs.len());
        assert_eq!(runs.iter().filter(|run| run.starts_with("Create")).count(), OBJECTS);
        assert_eq!(harness.complaints(), [""; 0]);
    }
}

mod draining {
    use super::*;

    #[on::create]
    async fn work(widget: &Widget, journal: Journal) {
        journal.note(format!("created {}", widget.name_any()));
        if widget.spec.mode == "slow" {
            journal.until_set("go on").await;
        }
    }

    #[on::delete(optional = true)]
    async fn part(widget: &Widget, journal: Journal) {
        journal.note(format!("deleted {}", widget.name_any()));
    }

    #[tokio::test]
    async fn an_object_that_goes_during_a_drain_still_gets_its_optional_delete() {
        let harness = harness!();
        let replica = harness.run(operator(&harness, "a").shards(1)).await;
        harness.create("goes", json!({})).await;
        harness.until_recorded("goes", "work/create").await;
        harness.create("slow", json!({"spec": {"mode": "slow"}})).await;
        harness.journal().until("created slow").await;
        let meanwhile = async {
            harness.until_logged("stopping").await;
            harness.widgets().delete("goes").await.unwrap();
            harness.journal().until("deleted goes").await;
            harness.journal().set("go on");
        };
        let (stopped, ()) = tokio::join!(replica.stop(), meanwhile);
        stopped.unwrap();
    }
}

mod storing {
    use k8s_openapi::api::core::v1::{ConfigMap, ServiceAccount};

    use super::*;

    /// Each child has a random name, so a replica that did not know them all would make another.
    #[on::reconcile]
    async fn provide(
        _widget: &Widget,
        maps: Children<ConfigMap>,
        accounts: Cache<ServiceAccount>,
    ) -> Result<Value> {
        if maps.list().is_empty() {
            maps.apply(serde_json::from_value(json!({"metadata": {"generateName": "child-"}}))?)
                .await?;
        }
        Ok(json!({"accounts": accounts.list().len()}))
    }

    fn stored(metrics: &str, resource: &str) -> usize {
        let line = metrics
            .lines()
            .find(|line| line.starts_with(&format!("operator_objects{{resource=\"{resource}")))
            .unwrap();
        line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as usize
    }

    #[tokio::test]
    async fn a_replica_stores_its_own_objects_and_their_children_and_all_of_a_cache() {
        let harness = harness!();
        for n in 0..10 {
            harness
                .at("/api/v1/namespaces/NS/serviceaccounts")
                .create(json!({"metadata": {"name": format!("a{n}")}}))
                .await
                .unwrap();
        }
        harness.create_many(60).await;
        let (mut replicas, mut logs) = (Vec::new(), Vec::new());
        for name in ["a", "b"] {
            replicas.push(harness.run(operator(&harness, name)).await);
            logs.push(harness.log());
            harness
                .widgets()
                .until("w59", |widget| widget["status"]["accounts"] == 10)
                .await
                .unwrap();
        }
        until_shares(&harness, &[4, 4]).await;
        let is_split = async || {
            let mut counts = Vec::new();
            for log in &logs {
                let metrics = ask_health(log, "/metrics").await?.1;
                counts.push(
                    ["widgets", "configmaps", "serviceaccounts"]
                        .map(|resource| stored(&metrics, resource)),
                );
            }
            let is_right = |[widgets, children, accounts]: &[usize; 3]| {
                *widgets > 0 && children == widgets && *accounts == 10
            };
            (counts.iter().all(is_right) && counts[0][0] + counts[1][0] == 60).then_some(())
        };
        until("each replica to store its share", is_split).await.unwrap();
        replicas.remove(0).stop().await.unwrap();
        harness
            .until_health(
                "/metrics",
                200,
                "operator_objects{resource=\"widgets.test.example.com\"} 60",
            )
            .await;
        harness
            .until_health(
                "/metrics",
                200,
                "operator_queue_depth{resource=\"widgets.test.example.com\"} 0",
            )
            .await;
        assert_eq!(harness.at("/api/v1/namespaces/NS/configmaps").list().await.unwrap().len(), 60);
    }
}

#[tokio::test]
async fn a_replica_with_another_number_of_shards_stands_by_until_the_others_have_gone() {
    let harness = harness!();
    let replica = |flag: &str| {
        let mut command = fixture_in(&harness, "plain");
        command.args([flag, "--own-namespace", harness.namespace()]);
        command
    };
    let mut running = Program::start(&mut replica("--shards=4")).await;
    running.until_logged("took the Lease").await;
    let mut running_flag = "--shards 4".to_owned();
    for flag in ["--shards=8", "--leader-elect", "--shards=2"] {
        let next = Program::start(&mut replica(flag)).await;
        assert_says!(next.until_logged("standing by").await, running_flag);
        assert!(!next.log().contains("took the Lease"));
        // The last replica crashes, and what it leaves behind only has to run out.
        if flag == "--shards=2" {
            running.kill();
        } else {
            running.stop().await;
        }
        next.until_logged("took the Lease").await;
        running = next;
        running_flag = flag.replace('=', " ");
    }
    until_shares(&harness, &[2]).await;
}
