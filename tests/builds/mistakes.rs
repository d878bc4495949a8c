//! The programs in tests/mistakes, and the errors that they get.

use std::{env, fs, process::Command};

use super::{ALONE, root, run};

/// The compiler whose wording the snapshots have.
const SNAPSHOTS_RUSTC: &str = "rustc 1.95.";
/// Set for the process that compiles the copies.
const COPIES: &str = "MISTAKES_COPIES";

#[test]
fn are_compile_errors_that_say_what_to_write() {
    if let Ok(copies) = env::var(COPIES) {
        return trybuild::TestCases::new().compile_fail(format!("{copies}/*.rs"));
    }
    let _alone = ALONE.blocking_lock();
    if run(root(), "rustc", &["--version"]).starts_with(SNAPSHOTS_RUSTC) {
        trybuild::TestCases::new().compile_fail("mistakes/*.rs");
    }
    each_has_our_message_at_the_right_line();
}

/// This holds for any compiler. trybuild cannot compare loosely, so it writes new snapshots for
/// copies.
fn each_has_our_message_at_the_right_line() {
    let copies = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let files =
        fs::read_dir(root().join("tests/mistakes")).unwrap().map(|entry| entry.unwrap().path());
    let programs: Vec<_> =
        files.filter(|file| file.extension().is_some_and(|it| it == "rs")).collect();
    let copy_of = |program: &std::path::Path| copies.path().join(program.file_name().unwrap());
    for program in &programs {
        fs::copy(program, copy_of(program)).unwrap();
    }
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", "mistakes::are_compile_errors_that_say_what_to_write"])
        .env(COPIES, copies.path())
        .env("TRYBUILD", "overwrite")
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    for program in &programs {
        let [wanted, found] = [program.clone(), copy_of(program)]
            .map(|file| errors(&fs::read_to_string(file.with_extension("stderr")).unwrap()));
        assert!(
            !wanted.is_empty() && wanted.iter().all(|error| found.contains(error)),
            "{}\nwanted: {wanted:#?}\nfound: {found:#?}",
            program.display()
        );
    }
}

/// Each error's line, and its message if that is ours.
fn errors(stderr: &str) -> Vec<(String, String)> {
    let mut errors = Vec::new();
    for (heading, place) in stderr.lines().zip(stderr.lines().skip(1)) {
        let Some((code, message)) =
            heading.strip_prefix("error").and_then(|rest| rest.split_once(": "))
        else {
            continue;
        };
        // The macros' errors have no code, and `on_unimplemented` words E0277.
        let message =
            if matches!(code, "" | "[E0277]") { without_paths(message) } else { code.into() };
        errors.push((place.rsplit(':').nth(1).unwrap_or_default().to_owned(), message));
    }
    errors
}

/// Compilers differ in how much of a type's path they print.
fn without_paths(message: &str) -> String {
    let is_in_name = |c: char| c.is_alphanumeric() || c == '_';
    let pieces = message.split_inclusive("::");
    pieces
        .map(|piece| {
            piece.strip_suffix("::").map_or(piece, |path| path.trim_end_matches(is_in_name))
        })
        .collect()
}
