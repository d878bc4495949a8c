use operator_core::plan::{Handler, Judge};

/// Every object decodes, and every `when` accepts.
pub struct Lenient;

impl Judge for Lenient {
    fn decodes(&mut self, _: &Handler) -> Result<(), String> {
        Ok(())
    }

    fn accepts(&mut self, _: &Handler) -> Result<bool, String> {
        Ok(true)
    }
}
