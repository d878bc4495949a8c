//! A model of the runtime: it keeps the newest state, and does what the planner says, a move at a
//! time.

use std::collections::VecDeque;

use operator_core::{
    failure::{Cause as Why, Denier, Failure},
    object::Object,
    planner::{
        Cause, Fault, FaultKind, Handler, Matcher, Memory, Outcome, Planner, Recovery, Run, Step,
        Write,
    },
    status::Patch,
};
use serde_json::{Value, json};

use crate::{World, server::Server};

struct Anything;

impl Matcher for Anything {
    fn decodes(&mut self, _: &Handler) -> Result<(), String> {
        Ok(())
    }

    fn accepts(&mut self, _: &Handler) -> Result<bool, String> {
        Ok(true)
    }
}

struct Slot {
    object: Object,
    first: Option<Object>,
    memory: Memory,
    gone: bool,
    /// A read found no such object, and the watch has yet to say so.
    vanished: bool,
    stale: bool,
    daemon: Option<(Run, Object, bool)>,
}

enum Doing {
    Writing(Write, Object),
    Running(Run, Object),
}

#[derive(Default)]
pub struct Process {
    /// The objects that have had the name, oldest first. Only the first is worked on.
    slots: VecDeque<Slot>,
    doing: Option<Doing>,
}

impl Process {
    pub fn start(server: &mut Server) -> Self {
        server.events.clear();
        let mut process = Self::default();
        server.object.iter().for_each(|object| process.observe(object.clone(), false, true));
        process
    }

    fn observe(&mut self, object: Object, gone: bool, at_start: bool) {
        match self.slots.iter_mut().find(|slot| slot.object.uid() == object.uid()) {
            Some(slot) => {
                slot.gone |= gone;
                if object.version().supersedes(slot.object.version()) {
                    slot.object = object;
                }
            }
            None if gone => {}
            None => {
                let memory = Memory::new(at_start);
                self.slots.push_back(Slot {
                    first: Some(object.clone()),
                    object,
                    memory,
                    gone,
                    vanished: false,
                    stale: false,
                    daemon: None,
                });
            }
        }
    }

    pub fn running_daemons(&self) -> usize {
        self.slots.iter().filter(|slot| slot.daemon.is_some()).count()
    }
}

/// What each handler writes. None of it changes at rest.
fn patches(name: &str, seen: &Object) -> Vec<Value> {
    let a = &seen.value()["spec"]["a"];
    match name {
        "first" => vec![json!({"status": {"created": true, "phase": 1}})],
        "any" => {
            vec![json!({"status": {"a": a}, "metadata": {"labels": {"handled": a.to_string()}}})]
        }
        "level" => vec![json!({"status": {"level": a}})],
        "tick" => vec![json!({"status": {"healthy": true}})],
        _ => Vec::new(),
    }
}

impl World {
    fn planner<T>(&mut self, call: impl FnOnce(&mut Planner) -> T) -> T {
        let (memory, status_subresource) =
            (&mut self.process.slots[0].memory, self.server.status_subresource);
        call(&mut Planner {
            rules: &self.rules,
            memory,
            now: self.now,
            status_subresource,
            notices: &mut Vec::new(),
        })
    }

    fn unlucky(&mut self, one_in: u8) -> bool {
        self.stormy && self.rng.u8(..one_in) == 0
    }

    pub fn deliver(&mut self) -> bool {
        let event = self.server.events.pop_front();
        event.map(|(object, gone)| self.process.observe(object, gone, false)).is_some()
    }

    /// Makes one move. Returns whether there was one to make.
    pub fn advance(&mut self) -> bool {
        match self.process.doing.take() {
            Some(Doing::Writing(write, object)) => drop(self.send(&write, &object)),
            Some(Doing::Running(run, seen)) => self.work(run, seen),
            None => return self.plan(),
        }
        true
    }

    fn plan(&mut self) -> bool {
        let daemon_fails = self.unlucky(8);
        let Some(slot) = self.process.slots.front_mut() else { return false };
        if let Some((run, seen, _)) =
            slot.daemon.take_if(|(_, _, stopping)| *stopping || daemon_fails)
        {
            self.finish(&run, &seen, daemon_fails.then_some(FaultKind::Plain));
            return true;
        }
        if slot.gone {
            slot.memory.mark_gone();
        } else if std::mem::take(&mut slot.stale) {
            match self.server.object.clone().filter(|fresh| fresh.uid() == slot.object.uid()) {
                Some(fresh) => slot.object = fresh,
                None => slot.vanished = true,
            }
            return true;
        } else if slot.vanished {
            return false;
        }
        let object = slot.object.clone();
        if let Some(first) = slot.first.take() {
            self.planner(|planner| planner.recall(&first));
        }
        let step = self.planner(|planner| planner.plan(&object, &mut Anything));
        if self.server.trace {
            println!("plan on {}: {step:?}", object.resource_version());
        }
        let slot = &mut self.process.slots[0];
        match step {
            Step::Write(write) => self.process.doing = Some(Doing::Writing(write, object)),
            Step::Run(run) => {
                self.journal.called(
                    &self.rules,
                    &self.server,
                    &run,
                    &object,
                    self.now,
                    slot.daemon.is_some(),
                );
                self.process.doing = Some(Doing::Running(run, object));
            }
            Step::StartDaemon(run) => {
                self.journal.called(
                    &self.rules,
                    &self.server,
                    &run,
                    &object,
                    self.now,
                    slot.daemon.is_some(),
                );
                slot.daemon = Some((run, object, false));
            }
            Step::StopDaemon(_) => slot.daemon.as_mut().unwrap().2 = true,
            Step::Wait(_) => return false,
            Step::Forget => drop(self.process.slots.pop_front()),
        }
        true
    }

    fn send(&mut self, write: &Write, object: &Object) -> bool {
        self.server.requests += 1;
        let author = write.patch["metadata"]["labels"].get("handled").map(|_| "any".to_owned());
        let unavailable = || Failure::new(Why::Unavailable, "cut");
        let reply = if self.unlucky(12) {
            Err(unavailable())
        } else if self.unlucky(25) {
            Err(Failure::new(Why::Denied(Denier::PodSecurity), "no"))
        } else {
            let reply = self.server.patch(write, object, author);
            if self.unlucky(12) { Err(unavailable()) } else { reply }
        };
        if self.server.trace {
            println!("reply: {:?}", reply.as_ref().map(Object::resource_version));
        }
        match reply {
            Ok(after) => {
                self.planner(|planner| planner.written(write, object, &after));
                self.process.observe(after, false, false);
                true
            }
            Err(failure) => {
                let recovery =
                    self.planner(|planner| planner.write_failed(write, object, &failure));
                self.process.slots[0].stale = recovery != Recovery::Replan;
                false
            }
        }
    }

    /// Finishes one more step of a running handler, or the handler.
    fn work(&mut self, mut run: Run, seen: Object) {
        let stepped = &*self.rules.handlers[run.handler].key == "stepped/update/spec.a";
        let step =
            ["one", "two"].into_iter().find(|step| stepped && !run.steps.contains_key(*step));
        let fault = match self.rng.u8(..12) {
            0 | 1 if self.stormy => Some(FaultKind::Plain),
            2 if self.stormy => Some(FaultKind::Waiting(None)),
            _ => None,
        };
        let (Some(step), None) = (step, fault) else { return self.finish(&run, &seen, fault) };
        self.planner(|planner| planner.step_finished(&run, &seen, step, Value::Null)).unwrap();
        run.steps.insert(step.into(), Value::Null);
        let newest = self.process.slots[0].object.clone();
        if let Some(write) = self.planner(|planner| planner.checkpoint(&newest))
            && self.send(&write, &newest)
        {
            self.journal.stored_steps(&run, &seen);
        }
        self.process.doing = Some(Doing::Running(run, seen));
    }

    fn finish(&mut self, run: &Run, seen: &Object, fault: Option<FaultKind>) {
        let name = &self.rules.handlers[run.handler].name;
        let patches = if fault.is_none() && run.cause != Cause::Finally {
            patches(name, seen)
        } else {
            Vec::new()
        };
        let fault = fault.map(|kind| Fault { kind, message: "failed".into(), reason: None });
        if self.server.trace {
            println!("{name} ended: {fault:?}");
        }
        self.journal.ended(run, seen, fault.is_none(), self.now);
        let outcome = Outcome {
            fault,
            patches: patches.into_iter().map(Patch::Object).collect(),
            ended: self.now,
            ..Outcome::default()
        };
        self.planner(|planner| planner.finished(run, seen, outcome));
    }
}
