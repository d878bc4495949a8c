//! A model of the runtime: it keeps the newest state, and does what the planner says, a move at a
//! time. Like the runtime, it asks the planner again only when there is news or a wait has ended.

use std::{collections::VecDeque, sync::Arc};

use fastrand::Rng;
use operator_core::{
    failure::{Cause as Why, Denier, Failure},
    object::Object,
    planner::{
        Author, Cause, Event, Fault, FaultKind, Handler, HandlerIndex, Lifecycle, Matcher, Memory,
        Outcome, Permits, Planner, Reason, Run, Step, Trigger, Wake, Write,
    },
    time::Time,
};
use serde_json::Value;

use crate::{World, journal::Started, release, server::Server};

/// The handlers' type has no room for `spec.undecodable`.
struct Typed<'a>(&'a Object);

impl Matcher for Typed<'_> {
    fn decodes(&mut self, _: &Handler) -> Result<(), String> {
        if self.0.value()["spec"]["undecodable"].is_null() { Ok(()) } else { Err("no".into()) }
    }

    fn accepts(&mut self, _: &Handler) -> Result<bool, String> {
        Ok(true)
    }
}

/// In a storm, other objects often have all of a handler's `concurrency`.
struct Crowd {
    rng: Option<Rng>,
    has_refused: bool,
}

impl Permits for Crowd {
    fn permits(&mut self, _: HandlerIndex) -> bool {
        let refuses = self.rng.as_mut().is_some_and(|rng| rng.u8(..4) == 0);
        self.has_refused |= refuses;
        !refuses
    }
}

struct Daemon {
    run: Run,
    seen: Object,
    is_stopping: bool,
}

struct Slot {
    object: Object,
    first: Option<Object>,
    memory: Memory,
    gone: bool,
    /// A read found no such object, and the watch has yet to say so.
    vanished: bool,
    stale: bool,
    has_had_a_pass: bool,
    /// A child has changed, and the planner has yet to be told.
    has_wake: bool,
    /// The planner has said to wait until then.
    asleep_until: Option<Time>,
    daemon: Option<Daemon>,
}

enum Doing {
    Writing(Box<Write>, Object),
    Running(Box<Run>, Object),
}

#[derive(Default)]
pub struct Process {
    /// The objects that have had the name, oldest first. Only the first is worked on.
    slots: VecDeque<Slot>,
    doing: Option<Doing>,
    pub notices: Vec<Reason>,
}

impl Process {
    pub fn start(server: &mut Server) -> Self {
        let mut process = Self::default();
        process.list(server);
        process
    }

    /// The first list of a process, or of a namespace that has come into the scope.
    fn list(&mut self, server: &mut Server) {
        server.events.clear();
        let uid = server.object.as_ref().map(Object::uid);
        for slot in &mut self.slots {
            slot.gone |= Some(slot.object.uid()) != uid;
            slot.asleep_until = None;
        }
        if let Some(object) = &server.object {
            self.observe(object.clone(), false, true);
        }
    }

    fn observe(&mut self, object: Object, gone: bool, at_start: bool) {
        match self.slots.iter_mut().find(|slot| slot.object.uid() == object.uid()) {
            Some(slot) => {
                let is_newer = object.version().supersedes(slot.object.version());
                if is_newer || gone {
                    slot.asleep_until = None;
                }
                slot.gone |= gone;
                if is_newer {
                    slot.object = object;
                }
            }
            None if gone => {}
            None => self.slots.push_back(Slot {
                first: Some(object.clone()),
                object,
                memory: Memory::new(at_start),
                gone,
                vanished: false,
                stale: false,
                has_had_a_pass: false,
                has_wake: false,
                asleep_until: None,
                daemon: None,
            }),
        }
    }

    pub fn running_daemons(&self) -> usize {
        self.slots.iter().filter(|slot| slot.daemon.is_some()).count()
    }
}

impl World {
    fn planner<T>(&mut self, object: &Object, call: impl FnOnce(&mut Planner) -> T) -> T {
        let slot = &mut self.process.slots[0];
        let lifecycle = if slot.gone {
            Lifecycle::Gone(None)
        } else if !self.is_in_scope {
            Lifecycle::OutOfScope { exists: !slot.vanished }
        } else {
            Lifecycle::of(object)
        };
        let mut notices = Vec::new();
        let answer = call(&mut Planner {
            rules: &self.rules,
            object,
            lifecycle,
            memory: &mut slot.memory,
            now: self.now,
            skew: Default::default(),
            status_subresource: self.server.status_subresource,
            notices: &mut notices,
        });
        for notice in notices {
            self.trace(format_args!("notice {:?}: {}", notice.reason, notice.message));
            self.journal.note(notice.reason.as_str());
            self.process.notices.push(notice.reason);
        }
        answer
    }

    /// Tells the planner of an event, with the newest state.
    fn tell(&mut self, event: Event) {
        let newest = self.process.slots[0].object.clone();
        self.planner(&newest, |planner| planner.handle(event));
    }

    fn unlucky(&mut self, one_in: u8) -> bool {
        self.stormy && self.rng.u8(..one_in) == 0
    }

    /// Delivers one watch event. A namespace that is out of scope has no watch.
    pub fn deliver(&mut self) -> bool {
        let Some((object, gone)) = self.server.events.pop_front() else { return false };
        if self.is_in_scope {
            self.process.observe(object, gone, false);
        }
        true
    }

    pub fn set_scope(&mut self, is_in_scope: bool) {
        if self.is_in_scope == is_in_scope {
            return;
        }
        self.trace(format_args!("in scope: {is_in_scope}"));
        self.is_in_scope = is_in_scope;
        self.journal.note_outside_cause();
        for slot in &mut self.process.slots {
            slot.asleep_until = None;
        }
        if is_in_scope {
            if self.process.slots.is_empty() {
                self.journal.crashed(&self.server);
            }
            self.process.list(&mut self.server);
        }
    }

    pub fn change_a_child(&mut self) {
        self.trace("a child changes");
        let Some(slot) = self.process.slots.back_mut() else { return };
        if self.is_in_scope {
            slot.has_wake = true;
            slot.asleep_until = None;
            self.journal.woken(slot.object.uid());
        }
    }

    /// Makes one move. Returns whether there was one to make.
    pub fn advance(&mut self) -> bool {
        match self.process.doing.take() {
            Some(Doing::Writing(write, object)) => drop(self.send(&write, &object)),
            Some(Doing::Running(run, seen)) => self.work(*run, seen),
            None => return self.plan(),
        }
        true
    }

    fn plan(&mut self) -> bool {
        let daemon_fails = self.unlucky(8);
        let Some(slot) = self.process.slots.front_mut() else { return false };
        if let Some(daemon) = slot.daemon.take_if(|daemon| daemon.is_stopping || daemon_fails) {
            slot.asleep_until = None;
            self.finish(&daemon.run, &daemon.seen, daemon_fails.then_some(FaultKind::Plain));
            return true;
        }
        if slot.asleep_until.is_some_and(|until| self.now < until) {
            return false;
        }
        if !slot.gone && std::mem::take(&mut slot.stale) {
            match self.server.object.clone().filter(|fresh| fresh.uid() == slot.object.uid()) {
                Some(fresh) => slot.object = fresh,
                None => slot.vanished = true,
            }
            return true;
        }
        if slot.vanished && !slot.gone && self.is_in_scope {
            return false;
        }
        let object = slot.object.clone();
        let is_woken = std::mem::take(&mut slot.has_wake);
        let has_had_a_pass = std::mem::replace(&mut slot.has_had_a_pass, true);
        if let Some(first) = slot.first.take() {
            self.planner(&first, |planner| planner.recall());
        }
        if is_woken && has_had_a_pass {
            self.journal.note_outside_cause();
            self.tell(Event::Woken(Wake::Child {
                author: Author::Other,
                trigger: Arc::new(Trigger::Object),
            }));
        }
        self.take_step(object)
    }

    fn take_step(&mut self, object: Object) -> bool {
        let mut crowd = Crowd { rng: self.stormy.then(|| self.rng.fork()), has_refused: false };
        let (step, overlaid) = self.planner(&object, |planner| {
            let overlaid = planner.overlaid();
            let agenda = planner.observe(&mut Typed(&object));
            let step = planner.plan(agenda, &mut crowd);
            planner.handle(Event::Began(&step));
            (step, overlaid)
        });
        let slot = &mut self.process.slots[0];
        if let Step::Run(run) | Step::StartDaemon(run) = &step {
            let started = Started {
                run,
                seen: &object,
                given: overlaid.as_ref().unwrap_or(&object),
                now: self.now,
                daemon_runs: slot.daemon.is_some(),
                is_in_scope: self.is_in_scope || slot.gone,
            };
            if self.server.trace {
                println!(
                    "{}: run {} on {}",
                    self.now.0,
                    self.rules.handlers[run.handler].key,
                    object.resource_version()
                );
            }
            self.journal.called(&self.rules, &self.server, &started);
        }
        match step {
            Step::Write(write) => {
                self.journal.planned(&self.rules, &object, &write, self.is_in_scope);
                self.process.doing = Some(Doing::Writing(Box::new(write), object))
            }
            Step::Run(run) => self.process.doing = Some(Doing::Running(Box::new(run), object)),
            Step::StartDaemon(run) => {
                slot.daemon = Some(Daemon { run, seen: object, is_stopping: false })
            }
            Step::StopDaemon(_) => slot.daemon.as_mut().unwrap().is_stopping = true,
            // The limiter queues the object again when the handler may start.
            Step::Limited(_) if crowd.has_refused => self.journal.note("limited"),
            Step::Wait(until) | Step::Limited(until) => {
                slot.asleep_until = Some(until.unwrap_or(Time(u64::MAX)));
                self.trace(format_args!("wait until {:?}", until.map(|until| until.0)));
                return false;
            }
            Step::Forget => {
                if !self.process.slots.pop_front().unwrap().gone {
                    self.trace("let go");
                    self.journal.note("left");
                    self.journal.crashed(&self.server);
                }
            }
        }
        true
    }

    fn send(&mut self, write: &Write, object: &Object) -> bool {
        self.server.requests += 1;
        let author = write.patch["metadata"]["labels"].get("handled").map(|_| "any".to_owned());
        let unavailable = || Failure::new(Why::Unavailable, "cut");
        self.trace(format_args!("write strict={} {}", write.is_strict, write.patch));
        let reply = if self.unlucky(12) {
            Err(unavailable())
        } else if self.unlucky(25) {
            Err(Failure::new(Why::Denied(Denier::PodSecurity), "no"))
        } else {
            let before = self.server.object.clone();
            let reply = self.server.patch(write, object, author);
            if let (Some(before), Ok(after)) = (&before, &reply) {
                self.journal.written(&self.rules, object, before, after);
            }
            if self.unlucky(12) {
                if let (Ok(after), Some(owner)) = (&reply, &write.owner) {
                    self.journal.note_unanswered_result(owner, after);
                }
                Err(unavailable())
            } else {
                reply
            }
        };
        self.trace(format_args!(
            "reply: {:?}",
            reply.as_ref().map(Object::resource_version).map_err(Failure::cause)
        ));
        match reply {
            Ok(after) => {
                self.planner(&after, |planner| {
                    planner.handle(Event::Written { write, before: object })
                });
                self.process.observe(after, false, false);
                true
            }
            Err(failure) => {
                self.process.slots[0].stale = self.planner(object, |planner| {
                    planner.handle(Event::WriteFailed { write, failure: &failure });
                    planner.reread_at().is_some()
                });
                false
            }
        }
    }

    /// Finishes one more step of a running handler, or the handler.
    fn work(&mut self, mut run: Run, seen: Object) {
        let key = &*self.rules.handlers[run.handler].key;
        let has_steps = key == "stepped/update/spec.a";
        let step =
            ["one", "two"].into_iter().find(|step| has_steps && !run.steps.contains_key(*step));
        let fault = match self.rng.u8(..12) {
            0 | 1 if self.stormy => Some(FaultKind::Plain),
            2 if self.stormy => Some(FaultKind::Waiting(None)),
            3 if self.stormy && ["first/create", "level/reconcile"].contains(&key) => {
                Some(FaultKind::Permanent)
            }
            _ => None,
        };
        let (Some(id), None) = (step, fault) else { return self.finish(&run, &seen, fault) };
        self.tell(Event::StepFinished { handler: run.handler, id, result: Value::Null });
        run.steps.insert(id.into(), Value::Null);
        let newest = self.process.slots[0].object.clone();
        if let Some(write) = self.planner(&newest, |planner| planner.checkpoint()) {
            self.tell(Event::Began(&Step::Write(write.clone())));
            if self.send(&write, &newest) {
                self.journal.stored_steps(&run, &seen);
            }
        }
        self.process.doing = Some(Doing::Running(Box::new(run), seen));
    }

    fn finish(&mut self, run: &Run, seen: &Object, fault: Option<FaultKind>) {
        let name = &self.rules.handlers[run.handler].name;
        let has_result = fault.is_none() && run.cause != Cause::Finally;
        let patches = if has_result { release::patches(name, seen) } else { Vec::new() };
        self.trace(format_args!("{name} ended: {fault:?}"));
        self.journal.ended(run, seen, fault.is_none(), self.now);
        let outcome = Outcome {
            fault: fault.map(|kind| Fault { kind, message: "failed".into(), reason: None }),
            changes: patches.into(),
            ended: self.now,
            ..Outcome::default()
        };
        self.tell(Event::Finished { run, seen, outcome });
    }
}
