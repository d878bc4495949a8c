//! A comparison as bars, one panel for each figure.

use std::fmt::Write;

use super::{
    comparison::{Comparison, median},
    figure,
};

const PANEL_WIDTH: usize = 420;
const PANEL_HEIGHT: usize = 80;
const LONGEST_BAR: f64 = 240.0;
const BARS: [(&str, &str); 2] = [("This SDK", "#1f6fd0"), ("kube-rs", "#a5abb3")];

pub fn draw(title: &str, Comparison(panels): &Comparison) -> String {
    let (width, height) = (2 * PANEL_WIDTH, panels.len().div_ceil(2) * PANEL_HEIGHT + 50);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' \
         font-family='sans-serif' font-size='13' fill='#222'>\n<rect width='{width}' \
         height='{height}' fill='#fff'/>\n<text x='16' y='26' font-size='15'>{title}, median of \
         the rounds. Shorter is better.</text>\n"
    );
    for (index, (label, rounds)) in panels.iter().enumerate() {
        let (x, y) = (index % 2 * PANEL_WIDTH + 16, index / 2 * PANEL_HEIGHT + 62);
        let values = rounds.each_ref().map(|values| median(values));
        let longest = values.into_iter().fold(f64::MIN_POSITIVE, f64::max);
        let _ = writeln!(svg, "<text x='{x}' y='{y}' font-weight='bold'>{label}</text>");
        for (row, ((name, colour), value)) in BARS.into_iter().zip(values).enumerate() {
            let (left, top, length) =
                (x + 80, y + 12 + row * 21, (value / longest * LONGEST_BAR).max(1.0));
            let _ = writeln!(
                svg,
                "<text x='{x}' y='{baseline}'>{name}</text><rect x='{left}' y='{top}' \
                 width='{length:.1}' height='15' fill='{colour}'/><text x='{:.1}' \
                 y='{baseline}'>{}</text>",
                left as f64 + length + 6.0,
                figure(value),
                baseline = top + 12,
            );
        }
    }
    svg + "</svg>\n"
}
