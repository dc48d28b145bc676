"""Read by plain `gunicorn app:app`. gunicorn itself honours PORT and WEB_CONCURRENCY."""

worker_class = "gthread"
threads = 512  # made only when needed; a stream or a blocking call holds one
worker_connections = 2048
keepalive = 95  # longer than a platform's router keeps an idle connection, or a request can race the close
control_socket_disable = True  # the default is one socket shared by all of a user's servers
