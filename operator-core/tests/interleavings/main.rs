//! Drives the planner through seeded interleavings of edits, reverts, failures, stale events,
//! crashes and deletions, and checks the guarantees. `SEED=n` replays one, with its trace.

mod journal;
mod process;
mod server;

use std::{collections::HashSet, time::Duration};

use fastrand::Rng;
use journal::Journal;
use operator_core::{
    name::OperatorName,
    planner::{Handler, HandlerKind, Period, Previous, Rules, Timer},
    time::Time,
};
use process::Process;
use serde_json::json;
use server::Server;

const INTERLEAVINGS: u64 = 10_000;
const TICK: Duration = Duration::from_secs(40);

/// Which handlers an operator has varies with the seed.
fn rules(rng: &mut Rng) -> Rules {
    let field = |path: &str| Some(path.parse().unwrap());
    let timer = Timer {
        period: Period::Interval(TICK),
        initial_delay: Duration::ZERO,
        idle: None,
        sharp: false,
    };
    let mut handlers = vec![
        Handler::new("first", HandlerKind::Create, None),
        Handler::new("second", HandlerKind::Create, None),
        Handler { previous: Previous::Input, ..Handler::new("any", HandlerKind::Update, None) },
        Handler {
            has_finally: true,
            ..Handler::new("stepped", HandlerKind::Update, field("spec.a"))
        },
        Handler::new("phase", HandlerKind::Field, field("status.phase")),
        Handler::new(
            "cleanup",
            HandlerKind::Delete { optional: false, unmatched: rng.bool() },
            None,
        ),
        Handler::new("resumed", HandlerKind::Resume, None),
        Handler::new("level", HandlerKind::Reconcile, None),
        Handler::new("tick", HandlerKind::Timer(timer), None),
        Handler::new("daemon", HandlerKind::Daemon { initial_delay: Duration::ZERO }, None),
    ];
    handlers.retain(|handler| &*handler.name == "first" || rng.u8(..3) > 0);
    handlers.iter_mut().for_each(|handler| handler.filter.labels = "!skip".parse().unwrap());
    Rules::new(OperatorName::new("op.example.com").unwrap(), handlers)
}

struct World {
    rng: Rng,
    rules: Rules,
    now: Time,
    server: Server,
    process: Process,
    journal: Journal,
    /// Whether handlers and requests may fail.
    stormy: bool,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (rules, mut server) = (rules(&mut rng), Server::new(rng.bool()));
        server.create(false);
        let process = Process::start(&mut server);
        Self {
            rng,
            rules,
            now: Time(1_000_000),
            server,
            process,
            journal: Journal::default(),
            stormy: true,
        }
    }

    fn restart(&mut self) {
        self.journal.crashed(&self.server);
        self.process = Process::start(&mut self.server);
    }

    fn disturb(&mut self) {
        let (rng, server) = (&mut self.rng, &mut self.server);
        // Few values, so that many edits are reverts.
        let value = [json!(null), json!(0), json!(1)][rng.usize(..3)].clone();
        match rng.u8(..28) {
            0..6 => server.edit(json!({"spec": {"a": value}})),
            6..9 => server.edit(json!({"spec": {"b": value}})),
            9..11 => server.edit(json!({"status": {"phase": value}})),
            11..13 => server.edit(
                json!({"metadata": {"labels": {"skip": (rng.u8(..3) == 0).then_some("yes")}}}),
            ),
            13..15 => server.toggle_foreign_finalizer(),
            15 => server.delete(),
            16..19 => server.create(rng.bool()),
            19 => server.replace(),
            20 => server.roll_record_back(rng),
            21..23 => self.restart(),
            23..25 => server.repeat_an_old_event(rng),
            _ => self.now = self.now + Duration::from_millis(rng.u64(..30_000)),
        }
    }

    fn settle(&mut self) {
        for _ in 0..4 {
            let mut moves = 0..2000;
            while self.deliver() || self.advance() {
                assert!(moves.next().is_some(), "guarantee 9: the operator never comes to rest");
            }
            self.now = self.now + Duration::from_secs(400);
        }
    }

    fn play(&mut self) {
        for _ in 0..self.rng.u32(20..160) {
            match self.rng.u8(..10) {
                0..2 => self.disturb(),
                2..4 => drop(self.deliver()),
                _ => drop(self.advance()),
            }
            self.now = self.now + Duration::from_millis(1);
        }
        self.stormy = false;
        self.settle();
        self.journal.check_at_rest(&self.rules, &self.server, self.process.running_daemons());

        let writes = self.server.requests;
        self.settle();
        self.restart();
        self.settle();
        assert_eq!(self.server.requests, writes, "guarantee 9: a write at rest or on a restart");
    }
}

#[test]
fn the_guarantees_hold_in_every_interleaving() {
    if let Ok(seed) = std::env::var("SEED") {
        let mut world = World::new(seed.parse().unwrap());
        world.server.trace = true;
        return world.play();
    }
    let play = |seed| {
        let played = std::panic::catch_unwind(|| {
            let mut world = World::new(seed);
            world.play();
            world.journal.causes
        });
        played.unwrap_or_else(|_| panic!("replay with SEED={seed}"))
    };
    let causes: HashSet<_> = std::thread::scope(|scope| {
        let halves = [0, 1].map(|half| {
            scope.spawn(move || {
                (half..INTERLEAVINGS).step_by(2).flat_map(play).collect::<HashSet<_>>()
            })
        });
        halves.into_iter().flat_map(|half| half.join().unwrap()).collect()
    });
    assert_eq!(causes.len(), 10, "some kind of handler never ran: {causes:?}");
}
