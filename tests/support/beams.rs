//! The releases of the fixture `beams`.

use std::process::Command;

use crate::Program;

/// One release: the variables with which the fixture becomes that release.
#[derive(Clone, Copy)]
pub struct BeamRelease {
    crd: &'static str,
    modules: &'static str,
}

impl BeamRelease {
    /// v1, with the field `meters`.
    pub const FIRST: Self = Self { crd: "first", modules: "beams::first::work" };
    /// It adds an admission webhook, which the later releases keep.
    pub const WITH_WEBHOOK: Self = Self { crd: "first", modules: "beams::first" };
    /// `meters` is renamed to `size`, with an alias.
    pub const RENAMED: Self = Self { crd: "renamed", modules: "beams::renamed" };
    /// It serves v2 as well, where the field is `length`.
    pub const SERVES_V2: Self = Self { crd: "serves-v2", modules: "beams::renamed,beams::convert" };
    /// It stores and handles v2, and still serves v1.
    pub const STORES_V2: Self = Self { crd: "stores-v2", modules: "beams::v2,beams::convert" };
    pub const ONLY_V2: Self = Self { crd: "only-v2", modules: "beams::v2" };
    pub const WITHOUT_WEBHOOK: Self = Self { crd: "only-v2", modules: "beams::v2::work" };

    pub fn variables(self) -> [(&'static str, &'static str); 2] {
        [("RELEASE", self.crd), ("FIXTURE", self.modules)]
    }

    /// The fixture `binary` as this release.
    pub fn command(self, binary: &str) -> Command {
        let mut command = Program::command(binary);
        command.envs(self.variables());
        command
    }
}
