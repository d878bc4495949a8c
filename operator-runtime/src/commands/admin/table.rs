//! Columns as kubectl prints them.

/// The widest column. A longer cell is not truncated; it shifts the rest of its own row.
const WIDEST: usize = 100;

pub(crate) fn render<const N: usize>(header: [&str; N], mut rows: Vec<[String; N]>) -> String {
    rows.insert(0, header.map(str::to_owned));
    rows.iter_mut().flatten().filter(|cell| cell.is_empty()).for_each(|cell| cell.push('-'));
    // Error text from a cluster may contain terminal escapes.
    rows.iter_mut().flatten().for_each(|cell| *cell = cell.replace(char::is_control, " "));
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or_default().min(WIDEST)
    });
    let line = |row: &[String; N]| {
        let padded: String =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}   ")).collect();
        format!("{}\n", padded.trim_end())
    };
    rows.iter().map(line).collect()
}
