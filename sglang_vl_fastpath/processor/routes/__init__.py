"""What a client has sent in an HTTP body, and what of it SGLang's route would lose.

`table.py` says where each route reads media. `parts.py` finds the media in a body. `body.py` prepares or
refuses a body before SGLang validates it, and `carry.py` puts the options and the salt into the request
that the route has made of it. `replies.py` adds the media details to a reply. `hooks/routes.py` calls the
last three.
"""
