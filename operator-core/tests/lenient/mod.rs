//! Drives a planner for which every object decodes, every `when` accepts and no limit applies.

use operator_core::{
    object::Object,
    planner::{Event, Handler, Lifecycle, Matcher, Memory, Notice, Permits, Planner, Rules, Step},
    time::Time,
};

struct Lenient;

impl Matcher for Lenient {
    fn decodes(&mut self, _: &Handler) -> Result<(), String> {
        Ok(())
    }

    fn accepts(&mut self, _: &Handler) -> Result<bool, String> {
        Ok(true)
    }
}

impl Permits for Lenient {}

/// A process that has found one object at its start.
pub struct Process<'r> {
    rules: &'r Rules,
    memory: Memory,
    pub notices: Vec<Notice>,
}

impl<'r> Process<'r> {
    pub fn new(rules: &'r Rules) -> Self {
        Self { rules, memory: Memory::new(true), notices: Vec::new() }
    }

    pub fn planner<'p>(&'p mut self, object: &'p Object) -> Planner<'p> {
        Planner {
            rules: self.rules,
            object,
            lifecycle: Lifecycle::of(object),
            memory: &mut self.memory,
            now: Time(1),
            skew: Default::default(),
            status_subresource: true,
            notices: &mut self.notices,
        }
    }

    /// Begins the next step.
    pub fn step(&mut self, object: &Object) -> Step {
        let mut planner = self.planner(object);
        let agenda = planner.observe(&mut Lenient);
        let step = planner.plan(agenda, &mut Lenient);
        planner.handle(Event::Began(&step));
        step
    }
}
