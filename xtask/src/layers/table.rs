//! A crate's table of layers in docs/architecture.md, and the rule that a module imports only from
//! layers with a lower number. `cargo xtask layers` checks that rule.
//!
//! A row reads ``| 2 | `config`, `commands/cli/` | What they hold |``. Each name in it is an entry:
//! a module, together with the modules inside it that are not entries themselves.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::{modules::Modules, source::Segments};

#[derive(Default)]
pub struct Table(Vec<Entry>);

#[derive(PartialEq)]
struct Entry {
    module: Segments,
    layer: u32,
}

impl Entry {
    fn name(&self) -> String {
        self.module.join("/")
    }
}

impl Table {
    /// Reads the rows between `heading` and the next heading of `page`.
    pub fn parse(page: &str, heading: &str) -> Result<Self> {
        let after_heading = page.lines().skip_while(|line| *line != heading).skip(1);
        let mut entries = Vec::new();
        for line in after_heading.take_while(|line| !line.starts_with('#')) {
            let cells: Vec<_> = line.split('|').collect();
            // Skip the prose, and then the table's header, whose first cell is no number.
            let [_, number, names, ..] = cells[..] else { continue };
            let Ok(layer) = number.trim().parse() else { continue };
            // Every second piece stands between backticks.
            for name in names.split('`').skip(1).step_by(2) {
                let module = name.trim_end_matches('/').split('/').map(str::to_owned).collect();
                entries.push(Entry { module, layer });
            }
        }
        ensure!(!entries.is_empty(), "there is no table of layers under \"{heading}\"");
        Ok(Self(entries))
    }

    /// The innermost entry that `module` is in.
    fn entry_of(&self, module: &[String]) -> Option<&Entry> {
        let around = self.0.iter().filter(|entry| module.starts_with(&entry.module));
        around.max_by_key(|entry| entry.module.len())
    }

    /// Whether the two modules are in different entries.
    pub fn separates(&self, one: &[String], other: &[String]) -> bool {
        match (self.entry_of(one), self.entry_of(other)) {
            (Some(one), Some(other)) => one != other,
            _ => false,
        }
    }

    /// Modules that the table lacks, entries that the crate lacks, and imports that do not go down.
    pub fn problems(&self, modules: &Modules) -> BTreeSet<String> {
        let mut problems = BTreeSet::new();
        for (path, module) in modules.iter() {
            // The crate's root needs no layer, and nor does a folder whose subfolders are listed.
            let holds_entries = self.0.iter().any(|entry| entry.module.starts_with(path));
            if self.entry_of(path).is_none() && !holds_entries {
                problems.insert(format!("{} is in no layer", module.file));
            }
        }
        for entry in &self.0 {
            if !modules.iter().any(|(path, _)| path.starts_with(&entry.module)) {
                problems.insert(format!("the table lists `{}`, which is no module", entry.name()));
            }
        }
        for import in modules.imports() {
            let Some(importer) = self.entry_of(import.from) else { continue };
            let Some(imported) = self.entry_of(import.to) else { continue };
            if imported != importer && imported.layer >= importer.layer {
                problems.insert(format!(
                    "{}, but `{}` is in layer {} and `{}` in {}",
                    import.description,
                    imported.name(),
                    imported.layer,
                    importer.name(),
                    importer.layer
                ));
            }
        }
        problems
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: &str = "\
### Flat
| Layer | Modules | What they hold |
|---|---|---|
| 1 | `low`, `beside` | Leaves |
| 2 | `high/` | The rest, such as `other` |

### Nested
| 1 | `commands/admin/` | |
| 2 | `operator` | |
| 3 | `commands/cli/` | |
";

    fn problems(heading: &str, files: &[(&str, &str)]) -> Vec<String> {
        Vec::from_iter(Table::parse(PAGE, heading).unwrap().problems(&Modules::of(files)))
    }

    fn problems_of_low(low: &str) -> Vec<String> {
        let root = "pub use high::{Top, Other as Renamed};";
        let files = [("lib", root), ("low", low), ("beside", ""), ("high", "use crate::low::A;")];
        problems("### Flat", &files)
    }

    #[test]
    fn an_import_from_above_is_named_with_its_file_however_it_is_written() {
        assert_eq!(
            problems_of_low("use crate::{high::{Top as T}};"),
            ["low.rs imports crate::high::Top, but `high` is in layer 2 and `low` in 1"]
        );
        for source in [
            "use crate::Top;",
            "use crate::Renamed;",
            "fn f() { super::high::f() }",
            "use crate::high::*;",
            "use crate::high::{self};",
            "use crate::beside;",
        ] {
            assert_eq!(problems_of_low(source).len(), 1, "{source}");
        }
    }

    #[test]
    fn comments_strings_and_tests_import_nothing() {
        let source = r#"
            /// [`crate::high`]
            pub(crate) const A: &str = "crate::high";
            mod tests { use crate::high; }
        "#;
        assert_eq!(problems_of_low(source), [""; 0]);
    }

    #[test]
    fn a_module_in_no_layer_and_an_entry_with_no_module_are_refused() {
        assert_eq!(
            problems("### Flat", &[("new", ""), ("low", ""), ("high/inner", "")]),
            ["new.rs is in no layer", "the table lists `beside`, which is no module"]
        );
    }

    #[test]
    fn subfolders_of_one_folder_can_be_in_different_layers() {
        let mut files = vec![
            ("commands", "pub mod admin; pub mod cli;"),
            ("commands/admin", ""),
            ("operator", "use crate::commands::admin::A;"),
            ("commands/cli", "use crate::operator::B; use super::admin::A;"),
        ];
        assert_eq!(problems("### Nested", &files), [""; 0]);

        files.push(("commands/admin/plan", "use crate::commands::cli::C;"));
        files.push(("commands/new", ""));
        assert_eq!(
            problems("### Nested", &files),
            [
                "commands/admin/plan.rs imports crate::commands::cli::C, but `commands/cli` is in \
                 layer 3 and `commands/admin` in 1",
                "commands/new.rs is in no layer"
            ]
        );
    }

    #[test]
    fn a_missing_table_is_an_error() {
        let error = Table::parse(PAGE, "### Core").err().unwrap();
        assert!(error.to_string().contains("### Core"));
    }
}
