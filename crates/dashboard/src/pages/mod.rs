//! Which page a URL names, and the frame around every page.

mod capacity;
mod cluster;
mod fleet;
mod node;
pub mod plan;
mod pool;

use std::sync::Arc;

use axum::http::StatusCode;
use hostel_api::name_syntax::is_subdomain;
use hostel_fleet::{Feed, Overview};
use hostel_reconcile::ObjectKey;
use maud::{DOCTYPE, Markup, html};
use serde::Deserialize;

use crate::{source::Source, view};

/// A URL's query.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Params {
    pub token: String,
    /// Words to search for.
    q: String,
    state: String,
    version: String,
    page: usize,
    /// For the pasted objects that name none.
    namespace: String,
}

struct Context<'a> {
    source: &'a Source,
    feed: &'a Feed,
    overview: Arc<Overview>,
    params: &'a Params,
}

#[derive(Default)]
struct Page {
    title: String,
    /// The pages above it, each with its path.
    trail: Vec<(String, String)>,
    /// Beside the title.
    badge: Option<Markup>,
    /// Forms, which an update must not replace while they are being filled in.
    controls: Option<Markup>,
    body: Markup,
    /// It costs much to make, so it is asked for less often.
    is_slow: bool,
}

impl Params {
    fn url(&self, path: &str) -> String {
        format!("{path}?token={}", self.token)
    }

    fn link(&self, path: &str, text: &str) -> Markup {
        html! { a href=(self.url(path)) { (text) } }
    }
}

fn cluster_path(cluster: &ObjectKey) -> String {
    format!("/clusters/{cluster}")
}

fn trail_to(cluster: &ObjectKey) -> Vec<(String, String)> {
    vec![
        ("Fleet".to_owned(), "/".to_owned()),
        (cluster.name.clone(), cluster_path(cluster)),
    ]
}

pub async fn render(source: &Source, path: &str, params: &Params) -> (StatusCode, Markup) {
    let plain = |title: &str, body| Page {
        title: title.to_owned(),
        body,
        ..Page::default()
    };
    let (status, page, is_stale) = match source.fleet() {
        Err(None) => (
            StatusCode::OK,
            plain(
                "Loading",
                view::empty("Reading the fleet. This page goes on by itself."),
            ),
            false,
        ),
        Err(Some(why)) => {
            let remedy = "It takes the right to list and watch HostedClusters and NodePools. If you have that in one namespace only, run `hostel dashboard -n NAMESPACE`.";
            (
                StatusCode::OK,
                plain(
                    "The fleet cannot be read",
                    html! { p.notice.bad { (view::said(&why)) } (view::empty(remedy)) },
                ),
                false,
            )
        }
        Ok((feed, overview)) => match choose(
            &Context {
                source,
                feed,
                overview,
                params,
            },
            path,
        )
        .await
        {
            Some(page) => (StatusCode::OK, page, !feed.is_live()),
            None => {
                let body = html! { p.empty { "It may have been deleted. " (params.link("/", "The fleet")) " has all that there is." } };
                (
                    StatusCode::NOT_FOUND,
                    plain("Not found", body),
                    !feed.is_live(),
                )
            }
        },
    };
    (status, frame(page, path, params, is_stale))
}

async fn choose(context: &Context<'_>, path: &str) -> Option<Page> {
    let parts = Vec::from_iter(path.split('/').filter(|it| !it.is_empty()));
    // They go into the paths of requests to API servers.
    if !parts.iter().all(|it| is_subdomain(it)) {
        return None;
    }
    match parts[..] {
        [] => Some(fleet::page(context)),
        ["capacity"] => Some(capacity::page(context).await),
        ["plan"] => Some(plan::page(context)),
        ["clusters", namespace, name] => {
            cluster::page(context, &ObjectKey::new(namespace, name)).await
        }
        ["clusters", namespace, name, "logs", what] => {
            cluster::log(context, &ObjectKey::new(namespace, name), what).await
        }
        ["clusters", namespace, name, "nodes", node] => {
            node::page(context, &ObjectKey::new(namespace, name), node).await
        }
        ["pools", namespace, name] => pool::page(context, &ObjectKey::new(namespace, name)).await,
        _ => None,
    }
}

fn frame(page: Page, path: &str, params: &Params, is_stale: bool) -> Markup {
    let area = ["/capacity", "/plan"]
        .into_iter()
        .find(|it| *it == path)
        .unwrap_or("/");
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (page.title) " · hostel" }
                link rel="icon" href="/assets/icon.svg";
                link rel="stylesheet" href="/assets/style.css";
                script type="module" src="/assets/app.js" {}
            }
            body data-interval=(if page.is_slow { 1000 } else { 500 }) {
                header {
                    a.skip href="#main" { "Skip to the page" }
                    span.brand { img src="/assets/icon.svg" alt="" width="22" height="22"; "hostel" }
                    nav aria-label="Main" {
                        @for (name, path) in [("Fleet", "/"), ("Capacity", "/capacity"), ("Plan", "/plan")] {
                            a href=(params.url(path)) aria-current=[(path == area).then_some("page")] { (name) }
                        }
                    }
                }
                main #main {
                    div #connection role="alert" {}
                    div #heading data-live {
                        @if is_stale { p.notice.bad role="alert" { "The management cluster does not answer. This is the last that it said." } }
                        @if !page.trail.is_empty() {
                            nav.trail aria-label="Breadcrumb" { @for (name, path) in &page.trail { (params.link(path, name)) } }
                        }
                        div.title { h1 { (page.title) } @if let Some(badge) = page.badge { (badge) } }
                    }
                    @if let Some(controls) = page.controls { div #controls { (controls) } }
                    div #body data-live { (page.body) }
                }
            }
        }
    }
}
