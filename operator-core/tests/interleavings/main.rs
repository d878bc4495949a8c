//! Drives the planner through seeded interleavings, and checks the guarantees and these rules:
//!
//! - **Nothing is destroyed on a guess:** no finalizer comes off before the clean-up, and no
//!   result removes another handler's field.
//! - **No result is lost:** later handlers see it, it is stored in the end, and until then its
//!   handler's condition is not `True`.
//! - **No wake is lost,** and the SDK's own conditions wake nobody.
//! - **Whatever a rival keeps undoing is redone less and less often,** with one warning.
//!
//! An interleaving has edits, reverts, deletions, stale events, crashes, new releases, wakes,
//! limits, changes of scope, a stale CRD, and handlers and writes that fail. `SEED=n` replays one
//! with its trace, and `SEEDS=n` sets how many are played.

mod journal;
mod process;
mod release;
mod rival;
mod server;

use std::{collections::HashSet, time::Duration};

use fastrand::Rng;
use journal::Journal;
use operator_core::{planner::Rules, time::Time};
use process::Process;
use serde_json::json;
use server::Server;

const INTERLEAVINGS: u64 = 10_000;
const MOST_FAILED_SEEDS: usize = 8;

struct World {
    rng: Rng,
    rules: Rules,
    now: Time,
    server: Server,
    process: Process,
    journal: Journal,
    is_in_scope: bool,
    /// Whether handlers and requests may fail, and limits may hold a handler up.
    stormy: bool,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let rules = release::first(&mut rng);
        let mut server = Server::new(rules.kstatus || rng.bool());
        server.prunes_id = rng.u8(..4) == 0;
        server.create(false);
        let process = Process::start(&mut server);
        Self {
            rng,
            rules,
            now: Time(1_000_000),
            server,
            process,
            journal: Journal::default(),
            is_in_scope: true,
            stormy: true,
        }
    }

    fn restart(&mut self) {
        self.trace("restart");
        self.journal.crashed(&self.server);
        self.is_in_scope = true;
        self.process = Process::start(&mut self.server);
    }

    fn trace(&self, what: impl std::fmt::Display) {
        if self.server.trace {
            println!("{}: {what}", self.now.0);
        }
    }

    fn disturb(&mut self) {
        let rng = &mut self.rng;
        let server = &mut self.server;
        // Few values, so that many edits are reverts.
        let value = [json!(null), json!(0), json!(1)][rng.usize(..3)].clone();
        let seldom = (rng.u8(..3) == 0).then_some("yes");
        match rng.u8(..38) {
            0..6 => server.edit(json!({"spec": {"a": value}})),
            6..9 => server.edit(json!({"spec": {"b": value}})),
            9..11 => server.edit(json!({"status": {"phase": value}})),
            11..13 => server.edit(json!({"metadata": {"labels": {"skip": seldom}}})),
            13..15 => server.toggle_foreign_finalizer(),
            15 => server.delete(),
            16..19 => server.create(rng.bool()),
            19 => server.replace(),
            20 => server.roll_record_back(rng),
            21..23 => self.restart(),
            23..25 => server.repeat_an_old_event(rng),
            25 => server.edit(json!({"spec": {"undecodable": seldom}})),
            26..28 => server.refuses_status = !server.refuses_status,
            28 => server.prunes_id = false,
            29..32 => self.change_a_child(),
            32 => self.set_scope(seldom.is_none()),
            33 => {
                release::next(&mut self.rules, rng);
                self.restart();
            }
            _ => self.now = self.now + Duration::from_millis(rng.u64(..30_000)),
        }
    }

    /// Lets the process work until it has nothing to do at this time.
    fn work_off(&mut self) {
        let mut moves = 0..2000;
        while self.deliver() || self.advance() {
            assert!(moves.next().is_some(), "guarantee 9: the operator never comes to rest");
        }
    }

    /// Each round is longer than any back-off.
    fn settle(&mut self) {
        for _ in 0..6 {
            self.work_off();
            self.now = self.now + Duration::from_secs(400);
        }
    }

    fn play(&mut self) {
        for _ in 0..self.rng.u32(20..200) {
            match self.rng.u8(..10) {
                0..2 => self.disturb(),
                2..4 => drop(self.deliver()),
                _ => drop(self.advance()),
            }
            self.now = self.now + Duration::from_millis(1);
        }
        self.trace("the storm is over");
        self.stormy = false;
        self.server.refuses_status = false;
        self.server.prunes_id = false;
        self.server.edit(json!({"spec": {"undecodable": null}}));
        self.set_scope(true);
        // This also unparks the handlers that have children.
        self.change_a_child();
        self.settle();
        self.journal.check_at_rest(&self.rules, &self.server, self.process.running_daemons());

        let writes = self.server.requests;
        self.settle();
        self.restart();
        self.settle();
        assert_eq!(self.server.requests, writes, "guarantee 9: a write at rest or on a restart");
        if self.rng.u8(..8) == 0 {
            self.fight_a_rival();
        }
    }
}

/// Plays one seed, and returns the causes for which handlers ran and the other things that happened.
/// The error is the seed.
fn play(seed: u64) -> Result<HashSet<String>, u64> {
    let played = std::panic::catch_unwind(|| {
        let mut world = World::new(seed);
        world.play();
        world.journal.happened
    });
    played.map_err(|_| seed)
}

/// Plays the seeds, and returns all that has happened. Past a few failed seeds, it stops.
fn play_all(seeds: impl Iterator<Item = u64>) -> HashSet<String> {
    let mut happened = HashSet::new();
    let mut failed = Vec::new();
    for seed in seeds {
        match play(seed) {
            Ok(events) => happened.extend(events),
            Err(seed) => failed.push(seed),
        }
        if failed.len() == MOST_FAILED_SEEDS {
            break;
        }
    }
    assert!(failed.is_empty(), "replay one of {failed:?} with SEED=n");
    happened
}

#[test]
fn the_guarantees_hold_in_every_interleaving() {
    if let Ok(seed) = std::env::var("SEED") {
        let mut world = World::new(seed.parse().unwrap());
        world.server.trace = true;
        return world.play();
    }
    let seeds = std::env::var("SEEDS").map_or(INTERLEAVINGS, |seeds| seeds.parse().unwrap());
    let happened: HashSet<_> = std::thread::scope(|scope| {
        let halves = [0, 1].map(|half| scope.spawn(move || play_all((half..seeds).step_by(2))));
        halves.into_iter().flat_map(|half| half.join().unwrap()).collect()
    });
    let causes = "Create Update Field Delete Unmatched Resume Reconcile Timer Daemon Finally";
    let notices = "FieldsDropped ResultNotWritten Undecodable HandlerGaveUp Contested RecordContested RecordDistrusted";
    for expected in
        causes.split(' ').chain(notices.split(' ')).chain(["overlaid", "limited", "left"])
    {
        assert!(happened.contains(expected), "{expected} never happened: {happened:?}");
    }
}
