//! The order in which entries get a worker, and that no wake-up is lost.

use std::time::Duration;

use futures::FutureExt;
use tokio::time::{Instant, timeout};

use super::*;
use crate::store::ResourceIndex;

fn entry(key: &str) -> Arc<StoreEntry> {
    Arc::new(StoreEntry::new(ResourceIndex(0), key.into()))
}

/// Takes every entry that is queued, and returns their keys in order. The entries stay running.
fn drain(queue: &Queue) -> Vec<String> {
    std::iter::from_fn(|| queue.next().now_or_never()).map(|entry| entry.key.to_string()).collect()
}

/// A queue whose delayed objects come due, and an object that a worker has.
fn with_running(key: &str) -> (Arc<Queue>, Arc<StoreEntry>) {
    let queue = Arc::new(Queue::default());
    let entry = entry(key);
    let own = queue.clone();
    tokio::spawn(async move { own.requeue_delayed().await });
    queue.wake(&entry, Priority::Live);
    assert_eq!(drain(&queue), [key]);
    (queue, entry)
}

fn after(seconds: u64) -> Option<Time> {
    Some(clock::now() + Duration::from_secs(seconds))
}

#[test]
fn live_changes_go_first_and_in_order() {
    let queue = Queue::default();
    for (key, priority) in
        [("old", Priority::Backlog), ("a", Priority::Live), ("b", Priority::Live)]
    {
        queue.wake(&entry(key), priority);
    }
    assert_eq!(drain(&queue), ["a", "b", "old"]);
}

#[test]
fn a_flood_of_live_changes_starves_neither_timers_nor_the_backlog() {
    let queue = Queue::default();
    for (key, priority) in
        [("live", Priority::Live), ("timed", Priority::Timed), ("old", Priority::Backlog)]
    {
        for _ in 0..100 {
            queue.wake(&entry(key), priority);
        }
    }
    let order = drain(&queue);
    let shares = ["live", "timed", "old"]
        .map(|key| order[..90].iter().filter(|taken| *taken == key).count());
    assert_eq!(shares, [80, 5, 5]);
}

#[test]
fn resources_take_turns_and_so_do_the_namespaces_of_each() {
    let queue = Queue::default();
    for (resource, key, count) in [(0, "flood/a", 100), (0, "quiet/a", 1), (1, "flood/b", 2)] {
        for _ in 0..count {
            queue.wake(
                &Arc::new(StoreEntry::new(ResourceIndex(resource), key.into())),
                Priority::Live,
            );
        }
    }
    assert_eq!(
        drain(&queue)[..6],
        ["flood/a", "flood/b", "quiet/a", "flood/b", "flood/a", "flood/a"]
    );
}

#[test]
fn an_object_is_queued_once_at_its_highest_priority() {
    let queue = Queue::default();
    let twice = entry("twice");
    queue.wake(&entry("first"), Priority::Backlog);
    for priority in [Priority::Backlog, Priority::Live, Priority::Timed] {
        queue.wake(&twice, priority);
    }
    assert_eq!(drain(&queue), ["twice", "first"]);
}

#[tokio::test(start_paused = true)]
async fn a_change_during_a_pass_gives_one_more_pass_afterwards() {
    let (queue, entry) = with_running("a");
    queue.wake(&entry, Priority::Live);
    queue.wake(&entry, Priority::Live);
    assert_eq!(drain(&queue), [""; 0]);
    queue.release(&entry, None);
    assert_eq!(drain(&queue), ["a"]);
    queue.release(&entry, None);
    assert_eq!(drain(&queue), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_delayed_object_comes_back_at_its_time_even_behind_a_later_one() {
    let (queue, late) = with_running("late");
    queue.release(&late, after(60));
    tokio::task::yield_now().await;
    let soon = entry("soon");
    let began = Instant::now();
    queue.release(&soon, after(5));
    for (key, seconds) in [("soon", 5), ("late", 60)] {
        assert_eq!((&*queue.next().await.key, began.elapsed().as_secs()), (key, seconds));
    }
}

#[tokio::test(start_paused = true)]
async fn a_pass_that_asks_for_no_requeue_cancels_the_earlier_one() {
    let (queue, entry) = with_running("a");
    queue.release(&entry, after(5));
    queue.wake(&entry, Priority::Live);
    assert_eq!(drain(&queue), ["a"]);
    queue.release(&entry, None);
    assert!(timeout(Duration::from_secs(60), queue.next()).await.is_err());
}

#[test]
fn no_object_has_two_workers_and_no_change_is_lost() {
    for seed in 0..500 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let queue = Queue::default();
        let entries = ["0", "1", "2", "3"].map(entry);
        let mut running = [false; 4];
        let mut changed = [false; 4];
        for _ in 0..200 {
            let index = rng.usize(..4);
            match rng.u8(..3) {
                0 => {
                    queue.wake(
                        &entries[index],
                        [Priority::Live, Priority::Timed, Priority::Backlog][rng.usize(..3)],
                    );
                    changed[index] = true;
                }
                1 if running[index] => {
                    running[index] = false;
                    queue.release(&entries[index], None);
                }
                _ => match queue
                    .next()
                    .now_or_never()
                    .map(|entry| entry.key.parse::<usize>().unwrap())
                {
                    Some(taken) => {
                        assert!(changed[taken] && !running[taken], "seed {seed}");
                        changed[taken] = false;
                        running[taken] = true;
                    }
                    None => assert!(
                        (0..4).all(|index| running[index] || !changed[index]),
                        "seed {seed}"
                    ),
                },
            }
        }
    }
}
