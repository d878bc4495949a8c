//! The modules of one crate, and which module imports from which. A module is a file.
//!
//! `cargo xtask layers` checks its rules on these imports.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result};

use super::source::{Segments, Source};
use crate::cargo;

/// Each module, by its path from the crate's root. The root's own path is empty.
#[derive(Default)]
pub struct Modules(BTreeMap<Segments, Module>);

pub struct Module {
    pub file: String,
    pub source: Source,
}

/// One module depends on another.
pub struct Import<'a> {
    pub from: &'a [String],
    pub to: &'a [String],
    /// For messages: "FILE imports crate::ITEM".
    pub description: String,
}

impl Modules {
    /// Reads every file under `folder`, which is relative to the workspace. Tests are left out.
    pub fn read(folder: &str) -> Result<Self> {
        let mut modules = Self::default();
        modules.read_folder(Path::new(folder), &[])?;
        Ok(modules)
    }

    fn read_folder(&mut self, folder: &Path, parent: &[String]) -> Result<()> {
        let entries = fs::read_dir(cargo::root().join(folder));
        for entry in entries.with_context(|| format!("cannot read {}", folder.display()))? {
            let entry = entry?;
            let file_name = entry.file_name().to_string_lossy().into_owned();
            let file = folder.join(&file_name);
            let mut path = parent.to_vec();
            match file_name.trim_end_matches(".rs") {
                "tests" => continue,
                // These files hold the folder's own module.
                "mod" | "lib" | "main" => {}
                name => path.push(name.to_owned()),
            }
            if entry.path().is_dir() {
                self.read_folder(&file, &path)?;
            } else if file_name.ends_with(".rs") {
                self.add(path, file.display().to_string(), &fs::read_to_string(entry.path())?)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, path: Segments, file: String, text: &str) -> Result<()> {
        let source = Source::parse(text).with_context(|| format!("cannot parse {file}"))?;
        self.0.insert(path, Module { file, source });
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Segments, &Module)> {
        self.0.iter()
    }

    /// The imports in `use` items, and the paths elsewhere that begin with `crate` or `super`.
    pub fn imports(&self) -> Vec<Import<'_>> {
        let mut imports = Vec::new();
        for (from, Module { file, source }) in &self.0 {
            let used = source.uses.iter().map(|item| &item.path);
            let inline = source.paths.iter().filter(|path| matches!(&*path[0], "crate" | "super"));
            for path in used.chain(inline) {
                let item = from_root(from, path);
                let description = format!("{file} imports crate::{}", item.join("::"));
                for to in self.modules_behind(item) {
                    imports.push(Import { from, to, description: description.clone() });
                }
            }
        }
        imports
    }

    /// The modules that an import of `item` depends on. The first is the module that has the item.
    /// If that module only re-exports the item, the module that the item comes from follows, and so
    /// on.
    fn modules_behind(&self, mut item: Segments) -> Vec<&Segments> {
        let mut found = Vec::new();
        // The map is sorted, so the last module whose path begins the item's is the innermost.
        while let Some((path, module)) = self.0.iter().rfind(|(path, _)| item.starts_with(path)) {
            // A `use` of another crate's item leads back to the same module, and would loop for
            // ever.
            if found.contains(&path) {
                break;
            }
            found.push(path);
            // For `store::Queue::new` in the module `store`, `name` is `Queue` and `inside` is
            // `new`. Nothing is left if the item is the module itself.
            let Some((name, inside)) = item[path.len()..].split_first() else { break };
            let mut uses = module.source.uses.iter();
            let Some(re_export) = uses.find(|used| used.local_name() == Some(name)) else { break };
            item = [&from_root(path, &re_export.path)[..], inside].concat();
        }
        found
    }

    /// Each file is given by its module's path, like `store/queue` or `lib`, and by its text.
    #[cfg(test)]
    pub fn of(files: &[(&str, &str)]) -> Self {
        let mut modules = Self::default();
        for (name, text) in files {
            let path = name.split('/').filter(|part| *part != "lib").map(str::to_owned).collect();
            modules.add(path, format!("{name}.rs"), text).unwrap();
        }
        modules
    }
}

/// Turns a path that is written in `module` into a path from the crate's root. A path into another
/// crate, like `std::fs`, comes out as an item of `module` itself, which breaks no rule.
fn from_root(module: &[String], path: &[String]) -> Segments {
    let mut whole = module.to_vec();
    for segment in path {
        match segment.as_str() {
            "crate" => whole.clear(),
            "super" => {
                whole.pop();
            }
            "self" => {}
            _ => whole.push(segment.clone()),
        }
    }
    whole
}
