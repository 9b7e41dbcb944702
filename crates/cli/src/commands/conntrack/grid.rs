//! A table that is laid out once for both the terminal and the page.

use maud::Markup;

use crate::render::html;
use crate::render::terminal::{Align, Terminal};

pub struct Grid {
    pub columns: Vec<(&'static str, Align)>,
    pub rows: Vec<Vec<String>>,
}

impl Grid {
    /// The first `names` columns hold words, and the rest numbers.
    pub fn new(
        titles: &[&'static str],
        names: usize,
        rows: impl IntoIterator<Item = Vec<String>>,
    ) -> Self {
        let align = |at| if at < names { Align::Left } else { Align::Right };
        let columns = titles.iter().enumerate().map(|(at, title)| (*title, align(at))).collect();
        Self { columns, rows: rows.into_iter().collect() }
    }

    pub fn text(&self, out: &mut Terminal) {
        out.gap();
        out.table(&self.columns, self.rows.iter().cloned());
    }

    pub fn html(&self) -> Markup {
        html::table(&self.columns, self.rows.clone())
    }
}
