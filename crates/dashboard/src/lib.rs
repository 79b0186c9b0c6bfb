//! The fleet in a browser. Pages are made here, as HTML in which all text is escaped, and
//! `assets/app.js` asks for the open page again twice a second.

mod guard;
mod pages;
mod source;
mod view;

use std::{net::Ipv4Addr, sync::Arc};

use anyhow::{Context as _, Result};
use axum::{
    Router,
    body::Bytes,
    extract::{DefaultBodyLimit, Query, State},
    http::{HeaderMap, StatusCode, Uri, header},
    middleware,
    response::{Html, IntoResponse, Response},
    routing::get,
};
use hostel_api::{manifest, names};
use hostel_local::home::Home;
use hostel_reconcile::Connection;
use tokio::{net::TcpListener, runtime::Handle, task::spawn_blocking};

use self::{guard::Guard, pages::Params, source::Source};

/// Path, media type and text. They hold nothing of the fleet, and need no token.
const ASSETS: [(&str, &str, &str); 3] = [
    (
        "/assets/app.js",
        "text/javascript; charset=utf-8",
        include_str!("../assets/app.js"),
    ),
    (
        "/assets/style.css",
        "text/css; charset=utf-8",
        include_str!("../assets/style.css"),
    ),
    (
        "/assets/icon.svg",
        "image/svg+xml",
        include_str!("../assets/icon.svg"),
    ),
];

pub struct Dashboard {
    listener: TcpListener,
    guard: Arc<Guard>,
    source: Arc<Source>,
}

impl Dashboard {
    /// `home` is set if `management` runs its control planes as processes of this machine.
    pub async fn listen(
        port: u16,
        management: Connection,
        home: Option<Home>,
        namespace: Option<String>,
    ) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
        let listener = listener
            .with_context(|| format!("cannot listen on port {port}; give another --port, or 0"))?;
        let guard = Arc::new(Guard::new(listener.local_addr()?.port()));
        Ok(Self {
            listener,
            guard,
            source: Source::start(management, home, namespace),
        })
    }

    pub fn url(&self) -> String {
        self.guard.url()
    }

    pub async fn serve(self) -> Result<()> {
        let mut router = Router::new();
        for (path, media, text) in ASSETS {
            router = router.route(
                path,
                get(move || async move { ([(header::CONTENT_TYPE, media)], text) }),
            );
        }
        let router = router
            .route("/plan", get(page).post(plan))
            .fallback(get(page))
            .layer(DefaultBodyLimit::max(manifest::MAX_BYTES))
            .layer(middleware::from_fn_with_state(self.guard, guard::check))
            .with_state(self.source);
        Ok(axum::serve(self.listener, router).await?)
    }
}

/// On a thread of its own, since a plan or a large fleet would hold up the watches.
async fn aside<Work: Future<Output = Response>>(
    work: impl FnOnce() -> Work + Send + 'static,
) -> Response {
    let done = spawn_blocking(|| Handle::current().block_on(work())).await;
    done.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}

async fn page(
    State(source): State<Arc<Source>>,
    Query(params): Query<Params>,
    uri: Uri,
    headers: HeaderMap,
) -> Response {
    aside(|| async move {
        let (status, markup) = pages::render(&source, uri.path(), &params).await;
        let tag = format!("\"{}\"", names::digest(markup.0.as_bytes(), 32));
        match headers
            .get(header::IF_NONE_MATCH)
            .is_some_and(|it| *it == tag)
        {
            true => StatusCode::NOT_MODIFIED.into_response(),
            false => (status, [(header::ETAG, tag)], Html(markup.0)).into_response(),
        }
    })
    .await
}

async fn plan(
    State(source): State<Arc<Source>>,
    Query(params): Query<Params>,
    manifests: Bytes,
) -> Response {
    aside(|| async move {
        pages::plan::result(&source, &params, &manifests)
            .await
            .into_response()
    })
    .await
}
