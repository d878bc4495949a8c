use std::{
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use tokio::time::{Instant, advance, sleep};
use tokio_util::sync::CancellationToken;

use super::*;
use crate::clock;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// A Lease whose renew deadline is in ten seconds.
fn lease(shard: u32) -> Arc<HeldLease> {
    HeldLease::new(&CancellationToken::new(), shard, Some(clock::now() + seconds(10)))
}

#[tokio::test(start_paused = true)]
async fn a_lease_is_held_until_its_renew_deadline_and_not_at_it() {
    let lease = lease(0);
    advance(Duration::from_millis(9999)).await;
    assert!(lease.is_held());
    advance(Duration::from_millis(1)).await;
    assert!(!lease.is_held());
}

#[tokio::test(start_paused = true)]
async fn a_renewal_moves_the_deadline_for_one_who_already_waits() {
    let lease = lease(0);
    let began = Instant::now();
    let renew = async {
        sleep(seconds(8)).await;
        lease.extend(clock::now() + seconds(10));
    };
    tokio::join!(lease.lapsed(), renew);
    assert_eq!(began.elapsed().as_secs(), 18);
}

#[tokio::test(start_paused = true)]
async fn a_renewal_that_comes_too_late_revives_nothing() {
    let lease = lease(0);
    advance(seconds(10)).await;
    lease.extend(clock::now() + seconds(10));
    assert!(!lease.is_held());
}

#[tokio::test(start_paused = true)]
async fn work_that_wakes_after_the_deadline_does_not_go_on() {
    let lease = lease(0);
    let writes = AtomicU32::new(0);
    let work = async {
        for _ in 0..5 {
            writes.fetch_add(1, Ordering::SeqCst);
            sleep(seconds(4)).await;
        }
    };
    assert_eq!(lease.fence(work).await, None);
    assert_eq!(writes.into_inner(), 3);
    assert!(lease.stopping.is_cancelled());
}

#[tokio::test(start_paused = true)]
async fn losing_a_lease_cancels_its_daemons_at_once() {
    let lease = lease(0);
    let began = Instant::now();
    lease.spawn_daemon(sleep(seconds(5)));
    tokio::task::yield_now().await;
    lease.halt();
    lease.join_daemons().await;
    assert_eq!(began.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_tells_handlers_to_stop_and_lets_them_finish() {
    let shutdown = CancellationToken::new();
    let lease = HeldLease::new(&shutdown, 0, None);
    shutdown.cancel();
    assert!(lease.stopping.is_cancelled());
    assert_eq!(lease.fence(sleep(seconds(3600))).await, Some(()));
}

#[tokio::test(start_paused = true)]
async fn an_object_is_ours_only_while_its_shards_lease_is_held() {
    let mode = Mode::Shards(2);
    let uid_in =
        |shard| (0..).map(|n| format!("uid-{n}")).find(|uid| mode.shard_of(uid) == shard).unwrap();
    let ownership = Ownership::new(Some(mode));
    ownership.begin(&[lease(1)]);
    assert_eq!([0, 1].map(|shard| ownership.covers(&uid_in(shard))), [false, true]);
    advance(seconds(10)).await;
    assert!(ownership.lease_of(&uid_in(1)).is_none());
}

#[tokio::test(start_paused = true)]
async fn a_standby_stores_every_object_and_needs_a_new_list_when_it_takes_over() {
    let ownership = Ownership::new(Some(Mode::Leader));
    let listed = LocalSeq::now();
    assert!(ownership.covers("u") && ownership.lease_of("u").is_none());
    assert!(*ownership.acquisitions().borrow() < listed);
    ownership.begin(&[lease(0)]);
    assert!(*ownership.acquisitions().borrow() > listed);
}
