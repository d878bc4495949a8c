//! Maintenance windows, under the harness's clock.

use std::time::SystemTime;

use k8s_openapi::jiff::Timestamp;
use operator_tests::*;

use super::scene::*;

/// A scene whose clock the test knows.
struct Calendar {
    scene: Scene,
    ahead: Duration,
}

impl Calendar {
    async fn new(window: Value) -> Self {
        let scene = Scene::new(1, []).await;
        let ship = ship("a", "Deployment", json!({"window": window}));
        scene.harness.apply(&ship.to_string()).await.unwrap();
        scene.harness.settle().await.unwrap();
        // `Scene::new` has taken two steps of two seconds.
        Self { scene, ahead: Duration::from_secs(4) }
    }

    async fn go_to(&mut self, time: &str) {
        let time = Duration::from_secs(time.parse::<Timestamp>().unwrap().as_second() as u64);
        let step = time - SystemTime::UNIX_EPOCH.elapsed().unwrap() - self.ahead;
        self.ahead += step;
        self.scene.harness.advance(step).await.unwrap();
    }

    /// Whether the Deployment has this image.
    async fn has(&self, image: &str) -> bool {
        let deployment = self.scene.harness.at(DEPLOYMENTS).get("a").await.unwrap().unwrap();
        image_of(&deployment["spec"]["template"]) == image
    }

    /// A release arrives before the window, and begins at `opens`. Another comes just before the
    /// window's last tenth, and begins at once. A third comes in that tenth, and waits.
    async fn check(&mut self, [before, opens, late, last_tenth]: [&str; 4]) {
        let [first, second, third] = ["a", "b", "c"].map(|name| format!("{name}:{}", &opens[..10]));
        self.go_to(before).await;
        self.scene.start_release(&first).await;
        assert!(!self.has(&first).await, "at {before}");
        let pending = self.scene.condition("a", "RestartPending").await;
        assert_says!(pending["message"], format!("its window, at {opens}"));
        self.go_to(opens).await;
        assert!(self.has(&first).await, "at {opens}");
        for (time, image, begins) in [(late, second, true), (last_tenth, third, false)] {
            // Each step lets one more pod become ready, so that the last restart is over.
            for _ in 0..3 {
                self.ahead += Duration::from_secs(1);
                self.scene.harness.advance(Duration::from_secs(1)).await.unwrap();
            }
            self.go_to(time).await;
            assert_eq!(self.scene.holders().await, [""; 0]);
            self.scene.start_release(&image).await;
            assert_eq!(self.has(&image).await, begins, "at {time}");
        }
        self.scene.start_release(&format!("b:{}", &opens[..10])).await;
    }
}

#[tokio::test]
async fn a_window_crosses_midnight_and_keeps_its_length_when_the_clocks_change() {
    let window = json!({"start": "0 22 * * 6", "duration": "10h", "timeZone": "Europe/Berlin"});
    let mut calendar = Calendar::new(window).await;
    // The clocks go forward on the Sunday of the second weekend, and back on that of the fourth.
    for (saturday, sunday, opens) in [
        ("2088-03-20", "2088-03-21", 21),
        ("2088-03-27", "2088-03-28", 21),
        ("2088-04-03", "2088-04-04", 20),
        ("2088-10-30", "2088-10-31", 20),
        ("2088-11-06", "2088-11-07", 21),
    ] {
        let last_tenth = opens + 9 - 24;
        let times = [
            format!("{saturday}T{}:55:00Z", opens - 1),
            format!("{saturday}T{opens}:00:00Z"),
            format!("{sunday}T{:02}:55:00Z", last_tenth - 1),
            format!("{sunday}T{last_tenth:02}:00:00Z"),
        ];
        calendar.check(times.each_ref().map(String::as_str)).await;
    }
}

#[tokio::test]
async fn a_window_opens_once_at_a_time_of_day_that_the_clocks_skip_or_repeat() {
    let window = json!({"start": "30 2 * * 0", "duration": "50m", "timeZone": "Europe/Berlin"});
    let mut calendar = Calendar::new(window).await;
    for (day, times) in [
        ("2088-03-28", ["00:55", "01:00", "01:40", "01:45"]),
        // In UTC, half past two comes a second time at 01:30.
        ("2088-10-31", ["00:25", "00:30", "01:10", "01:31"]),
    ] {
        let times = times.map(|time| format!("{day}T{time}:00Z"));
        calendar.check(times.each_ref().map(String::as_str)).await;
    }
}

#[tokio::test]
async fn what_has_begun_in_a_window_is_finished_after_it() {
    let window = json!({"start": "0 0 1 1 *", "duration": "1m"});
    let mut scene = Scene::new(1, [ship("a", "Members", json!({"window": closed_window()}))]).await;
    scene.release("slow:1").await;
    scene.edit("a", json!({"window": {"start": "* * * * *", "duration": "1h"}})).await;
    scene.edit("a", json!({"window": window})).await;
    assert_eq!(scene.images("a").await, ["app:1", "slow:1"]);
    scene.pass(Duration::from_secs(400)).await;
    assert_eq!(scene.images("a").await, ["slow:1"; 2]);
}

#[tokio::test]
async fn a_bad_window_is_that_objects_condition_and_takes_no_turn() {
    let bad = [
        (json!({"start": "at night", "duration": "1h"}), "its start"),
        (json!({"start": "0 0 30 2 *", "duration": "1h"}), "never matches"),
        (json!({"start": "0 0 0 1 1 * 2020", "duration": "1h"}), "no date in the future"),
        (json!({"start": "* * * * *", "duration": "0s"}), "at least 10s"),
        (json!({"start": "* * * * *", "duration": "6"}), "its duration"),
        (json!({"start": "* * * * *", "duration": "1h", "timeZone": "Mars"}), "its timeZone"),
    ];
    let name = |index: usize| format!("bad{index}");
    let ships = bad.iter().enumerate();
    let ships = ships.map(|(i, (window, _))| ship(&name(i), "Members", json!({"window": window})));
    let mut scene = Scene::new(1, ships.chain([ship("good", "Members", json!({}))])).await;
    for (image, status) in [("app:1", "False"), ("app:2", "True")] {
        scene.release(image).await;
        for (index, (_, cause)) in bad.iter().enumerate() {
            let pending = scene.condition(&name(index), "RestartPending").await;
            assert_eq!([&pending["status"], &pending["reason"]], [status, "InvalidWindow"]);
            assert_says!(pending["message"], cause);
            assert_eq!(scene.images(&name(index)).await, ["app:1"; 2]);
        }
        assert_eq!(scene.images("good").await, [image; 2]);
    }
    assert_eq!(scene.holders().await, [""; 0]);
    scene.edit("bad0", json!({"window": null})).await;
    assert_eq!(scene.images("bad0").await, ["app:2"; 2]);
}
