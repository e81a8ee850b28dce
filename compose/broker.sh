#!/bin/sh
# `run` starts RabbitMQ with the settings that are mounted at /root/broker, and `ctl ARG...` is its rabbitmqctl.
set -eu
export HOME=/var/lib/rabbitmq LANG=C.UTF-8 RABBITMQ_NODENAME=rabbit@localhost RABBITMQ_LOGS=-
export RABBITMQ_CONFIG_FILE=/run/broker/rabbitmq.conf
# Erlang's own ports have no TLS.
export ERL_EPMD_ADDRESS=127.0.0.1 ERL_AFLAGS='-kernel inet_dist_use_interface {127,0,0,1}'
action=$1
shift
program=rabbitmqctl
if [ "$action" = run ]; then
    program=rabbitmq-server
    # The mounted files are the admin's alone, so the broker's user gets copies.
    install -d -o rabbitmq -m 0700 /run/broker
    install -o rabbitmq -m 0600 /root/broker/* /run/broker/
    sed -i 's|= /.*/broker/|= /run/broker/|' "$RABBITMQ_CONFIG_FILE"
    chown rabbitmq:rabbitmq "$HOME"
elif [ ! -e "$HOME/.erlang.cookie" ]; then
    echo 'the broker has not started yet' >&2 # rabbitmqctl would race it to make the cookie.
    exit 69
elif [ "$1" = import_definitions ]; then
    install -o rabbitmq -m 0600 /root/broker/definitions.json /run/broker/
    set -- "$1" /run/broker/definitions.json
fi
cd "$HOME"
exec setpriv --reuid rabbitmq --regid rabbitmq --init-groups "/usr/lib/rabbitmq/bin/$program" "$@"
