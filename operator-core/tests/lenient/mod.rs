use operator_core::planner::{Handler, Matcher};

/// Every object decodes, and every `when` accepts.
pub struct Lenient;

impl Matcher for Lenient {
    fn decodes(&mut self, _: &Handler) -> Result<(), String> {
        Ok(())
    }

    fn accepts(&mut self, _: &Handler) -> Result<bool, String> {
        Ok(true)
    }
}
